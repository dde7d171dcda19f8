package layout

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// Version is the newest format of record that this release reads and writes.
const Version = 1

// kinds holds the stored name of each kind of record.
var kinds = map[string]Record{
	"init": Init{}, "snapshot": Snapshot{}, "restore": Restore{}, "peer": Peer{}, "note": Note{}, "register": Register{}, "gone": Gone{},
	"propose": Propose{}, "open": Open{}, "abandon": Abandon{}, "switched": Switched{}, "read": Read{}, "force": Force{}, "cut": Cut{},
	"retire": Retire{}, "release": Release{}, "swept": Swept{}, "swap": BeginSwap{}, "seal": Seal{}, "unseal": Unseal{}, "swapped": Swapped{},
	"delete": Delete{}, "amend": Amend{}, "group": AddGroup{}, "ungroup": RemoveGroup{}, "lock": Lock{}, "unlock": Unlock{},
	"purge": Purged{}, "failures": Failed{},
}

// header is what every release writes, in one JSON object with the record's own fields.
type header struct {
	Version int    `json:"v"`
	Kind    string `json:"type"`
	// Nonce lets the appender find its record.
	Nonce string `json:"nonce,omitempty"`
	// Optional lets a release that does not know the record skip it.
	Optional bool `json:"optional,omitempty"`
}

// Errors of Decode.
var (
	// ErrNewer reports a record that only a newer release can read.
	ErrNewer = errors.New("the control log has a record from a newer release of shardproxy")
	// ErrSkip reports bytes that are no record, or one that may be ignored.
	ErrSkip = errors.New("not a record that matters")
)

// Encode writes a record in the current format. It refuses one that Decode
// would take for a newer release's, since that would stop every sidecar.
func Encode(r Record, nonce string) ([]byte, error) {
	head := header{Version: Version, Nonce: nonce}
	for name, kind := range kinds {
		if reflect.TypeOf(kind) == reflect.TypeOf(r) {
			head.Kind = name
		}
	}
	if head.Kind == "" || !isValid(r) {
		return nil, fmt.Errorf("a %T record is not valid", r)
	}
	first, _ := json.Marshal(head)
	fields, err := json.Marshal(r)
	if err != nil || string(fields) == "{}" {
		return first, err
	}
	return slices.Concat(first[:len(first)-1], []byte(","), fields[1:]), nil
}

// Decode reads a record. Any version, kind or field that this release lacks makes it a newer one.
func Decode(data []byte) (r Record, nonce string, err error) {
	var head header
	// A newer release may give the other fields of the header other types.
	_ = json.Unmarshal(data, &head)
	if head.Version < 1 {
		return nil, "", ErrSkip
	}
	if head.Version <= Version && kinds[head.Kind] != nil {
		r = decodeFields(data, reflect.TypeOf(kinds[head.Kind]))
	}
	switch {
	case r != nil && isValid(r):
		if holder, ok := r.(interface{ state() *State }); ok {
			holder.state().measure()
		}
		return r, head.Nonce, nil
	case head.Optional:
		return nil, "", ErrSkip
	}
	return nil, "", ErrNewer
}

// decodeFields returns nil unless the kind has a place for every field.
func decodeFields(data []byte, kind reflect.Type) Record {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(data, &fields)
	for _, name := range []string{"v", "type", "nonce", "optional"} {
		delete(fields, name)
	}
	data, _ = json.Marshal(fields)
	decoder, record := json.NewDecoder(bytes.NewReader(data)), reflect.New(kind)
	decoder.DisallowUnknownFields()
	if decoder.Decode(record.Interface()) != nil {
		return nil
	}
	return record.Elem().Interface().(Record)
}

// isValid guards the rules, which index into what a record brings.
func isValid(record Record) bool {
	switch r := record.(type) {
	case Snapshot:
		return r.State != nil && r.State.valid()
	case Restore:
		return isValid(r.Snapshot) && r.State.Founded()
	case Propose:
		return r.Proposal != nil && r.valid()
	case Read:
		return r.Round <= Emptied
	case BeginSwap:
		return r.Swap.valid()
	case Seal:
		return r.Swap.valid()
	case Unseal:
		return r.Swap.valid()
	case Swapped:
		return r.Swap.valid()
	case Amend:
		return r.Spec != nil && r.Spec.valid()
	}
	return true
}

func knownBackend(b routing.Backend) bool { return b.Traits() != routing.Traits{} }

func validGeneration(g *routing.Generation) bool {
	return knownBackend(g.Backend) && g.Validate() == nil
}

// unnameable reports whether the shards' names cannot be worked out. That is the only
// check for a generation that is merely to be deleted, since it may have no key.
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
	return (l.Old != nil || l.Superseded == nil) && !slices.ContainsFunc(l.Olds(), func(o *Old) bool { return !o.valid() })
}

func (o *Old) valid() bool {
	if o == nil {
		return false
	}
	for _, rounds := range o.Rounds {
		if len(rounds) != o.Generation.Shards || slices.ContainsFunc(rounds, func(round byte) bool { return round > Emptied }) {
			return false
		}
	}
	return validGeneration(&o.Generation) && o.Arguments.Validate() == nil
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
