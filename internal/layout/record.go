package layout

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

// Version is the newest format of record that this release reads and writes.
const Version = 1

// Type says what a record does.
type Type string

// The types of record, each with the fields that it uses.
const (
	// TypeInit gives the vhost its Secret. The first one counts.
	TypeInit Type = "init"
	// TypeSnapshot holds the State after the record at offset Through.
	TypeSnapshot Type = "snapshot"
	// TypeRestore gives a log the State that a deleted one had after offset
	// Through. With Afresh it first forgets its own, whose start is gone.
	TypeRestore Type = "restore"
	// TypePeer announces a gossip Address.
	TypePeer Type = "peer"
	// TypeNote stores Value under Key.
	TypeNote Type = "note"

	// TypeRegister makes Writer a writer, in place of those in Gone, whose
	// duties it inherits.
	TypeRegister Type = "register"
	// TypeGone removes the writers in Gone, which can no longer publish.
	TypeGone Type = "gone"
	// TypeSwitched says that Writer has left Queue's old Generation.
	TypeSwitched Type = "switched"

	// TypePropose announces a Proposal before its shards are made, so that they
	// are removed if it never opens.
	TypePropose Type = "propose"
	// TypeOpen makes the proposed Generation current.
	TypeOpen Type = "open"
	// TypeAbandon gives up the proposed Generation.
	TypeAbandon Type = "abandon"
	// TypeRead says that Group has completed Round on Shards of the old Generation.
	TypeRead Type = "read"
	// TypeForce opens the gate behind the old Generation.
	TypeForce Type = "force"
	// TypeCut says that the old Generation's exchanges are gone.
	TypeCut Type = "cut"
	// TypeRetire drops the finished old Generation.
	TypeRetire Type = "retire"
	// TypeRelease gives up the kept Generation.
	TypeRelease Type = "release"
	// TypeSwept says that the discarded Generation is gone from the broker.
	TypeSwept Type = "swept"
	// TypeDelete removes the queue whose layout id is Generation.
	TypeDelete Type = "delete"

	// TypeAmend replaces the Spec of the current Generation where no message has
	// to move: inlets, settings, and more queues of the plugin.
	TypeAmend Type = "amend"
	// TypeGroup adds Group, or with Key gives it that new epoch.
	TypeGroup Type = "group"
	// TypeUngroup forgets Group, so that no change waits for it.
	TypeUngroup Type = "ungroup"
	// TypeLock gives Writer the queue's exclusive consumer; TypeUnlock ends that.
	TypeLock   Type = "lock"
	TypeUnlock Type = "unlock"
	// TypePurge records a Purge.
	TypePurge Type = "purge"
	// TypeFailures records Failures; a count of 0 forgets one.
	TypeFailures Type = "failures"
)

// Record is one entry of the control log. Applying one twice does no harm.
type Record struct {
	Version int  `json:"v"`
	Type    Type `json:"type"`
	// Nonce lets the appender find its record.
	Nonce string `json:"nonce,omitempty"`
	// Optional lets a release that does not know the record skip it.
	Optional bool `json:"optional,omitempty"`

	Queue      string   `json:"queue,omitempty"`
	Generation string   `json:"generation,omitempty"`
	Writer     string   `json:"writer,omitempty"`
	Gone       []string `json:"gone,omitempty"`
	Group      string   `json:"group,omitempty"`
	Round      int      `json:"round,omitempty"`
	Shards     []int    `json:"shards,omitempty"`
	Address    string   `json:"address,omitempty"`
	Key        string   `json:"key,omitempty"`
	Value      []byte   `json:"value,omitempty"`
	Secret     []byte   `json:"secret,omitempty"`

	Proposal *Proposal `json:"proposal,omitempty"`
	Spec     *Spec     `json:"spec,omitempty"`
	Swap     *Swap     `json:"swap,omitempty"`
	Purge    *Purge    `json:"purge,omitempty"`
	Failures []Failure `json:"failures,omitempty"`

	Through int64  `json:"through,omitempty"`
	State   *State `json:"state,omitempty"`
	Afresh  bool   `json:"afresh,omitempty"`
}

// Ping changes nothing. Whoever reads it has read all that came before.
func Ping() Record { return Record{Type: TypeNote, Key: "ping"} }

// SnapshotRequest asks the running sidecars for a snapshot. To a release that
// does not answer, it is the removal of a note that never existed.
func SnapshotRequest() Record { return Record{Type: TypeNote, Key: "snapshot"} }

// Proposal is a generation that is being made.
type Proposal struct {
	Queue string `json:"queue"`
	// From is the generation to replace, or "" for a queue's first layout.
	From string `json:"from,omitempty"`
	Spec Spec   `json:"spec"`
	// Before is where a first layout's earlier messages are.
	Before *routing.Generation `json:"before,omitempty"`
	Finer  bool                `json:"finer,omitempty"`
	Forced bool                `json:"forced,omitempty"`
	At     time.Time           `json:"at"`
}

// Errors of Decode.
var (
	// ErrNewer reports a record that only a newer release can read.
	ErrNewer = errors.New("the control log has a record from a newer release of shardproxy")
	// ErrSkip reports bytes that are no record, or one that may be ignored.
	ErrSkip = errors.New("not a record that matters")
)

// Encode writes the record in the current format. It refuses one that Decode
// would take for a newer release's, since that would stop every sidecar.
func (r Record) Encode() ([]byte, error) {
	if !r.understood() {
		return nil, fmt.Errorf("a %q record is not valid", r.Type)
	}
	r.Version = Version
	return json.Marshal(r)
}

// Decode reads a record. Every release writes a JSON object with "v", and any
// version, type or field that this one lacks makes the record a newer one.
func Decode(data []byte) (Record, error) {
	var head struct {
		Version  int  `json:"v"`
		Optional bool `json:"optional"`
	}
	if json.Unmarshal(data, &head) != nil || head.Version < 1 {
		return Record{}, ErrSkip
	}
	var record Record
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if head.Version <= Version && decoder.Decode(&record) == nil && record.understood() {
		if record.Type == TypeSnapshot || record.Type == TypeRestore {
			for _, l := range record.State.Layouts {
				l.measure()
			}
		}
		return record, nil
	}
	if head.Optional {
		return Record{}, ErrSkip
	}
	return Record{}, ErrNewer
}

func (r *Record) understood() bool {
	switch r.Type {
	case TypeSnapshot:
		return r.State != nil && r.State.valid()
	case TypeRestore:
		return r.State != nil && r.State.valid() && r.State.Founded()
	case TypePropose:
		return r.Proposal != nil && r.Proposal.valid()
	case TypeRead:
		return r.Round <= Emptied
	case TypeSwap, TypeSeal, TypeUnseal, TypeSwapped:
		return r.Swap.valid()
	case TypeAmend:
		return r.Spec != nil && r.Spec.valid()
	}
	return stateRules[r.Type] != nil || layoutRules[r.Type] != nil
}

func knownBackend(b routing.Backend) bool {
	return b == routing.Classic || b == routing.Quorum || b == routing.Stream || b.Borrowed()
}

func validGeneration(g *routing.Generation) bool {
	return knownBackend(g.Backend) && g.Validate() == nil
}

// unnameable is for generations that are only ever removed, and may have no key.
func unnameable(g routing.Generation) bool {
	return !knownBackend(g.Backend) || g.Shards < 1 || len(g.Queues) != g.Shards && (len(g.Queues) > 0 || g.Shards > routing.MaxShards)
}

func (s *Spec) valid() bool {
	knownKind := s.Kind == routing.KindQueue || s.Kind == routing.KindExchange
	knownOrder := s.Order == routing.OrderKey || s.Order == routing.OrderStrict || s.Order == routing.OrderNone
	validTables := s.Arguments.Validate() == nil && s.PolicyArguments.Validate() == nil &&
		(s.Declared == nil || s.Declared.Arguments.Validate() == nil)
	return knownKind && knownOrder && validGeneration(&s.Generation) && validTables
}

func (p *Proposal) valid() bool {
	return p.Spec.valid() && (p.Before == nil || validGeneration(p.Before))
}

func (l *Layout) valid() bool {
	if l == nil || !l.Spec.valid() || slices.ContainsFunc(l.Kept, unnameable) {
		return false
	}
	if l.Old == nil {
		return true
	}
	for _, rounds := range l.Old.Rounds {
		if len(rounds) != l.Old.Generation.Shards || slices.ContainsFunc(rounds, func(round byte) bool { return round > Emptied }) {
			return false
		}
	}
	return validGeneration(&l.Old.Generation) && l.Old.Arguments.Validate() == nil
}

func (s *State) valid() bool {
	for name, l := range s.Layouts {
		if !l.valid() || l.Name != name {
			return false
		}
	}
	for i := range s.Proposals {
		if !s.Proposals[i].valid() {
			return false
		}
	}
	return !slices.ContainsFunc(s.Discarded, unnameable)
}
