package layout

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/routing"
)

// Limits on the parts of a state. See sizeLimit for the whole.
const (
	MaxLayouts    = 4096
	MaxGroups     = 256
	MaxSuperseded = 8
	maxProposals  = 256
	maxPeers      = 32
	maxFailures   = 64
	maxNoteBytes  = 1 << 20
)

// Verdicts on records that change nothing.
var (
	ErrNoQueue = errors.New("no sharded queue has that name")
	ErrExists  = errors.New("the queue already has a layout")
	ErrBusy    = errors.New("another layout change is under way")
	ErrStale   = errors.New("another layout change came first")
	ErrLocked  = errors.New("the queue has an exclusive consumer")
	ErrLimit   = errors.New("a limit of the control log is reached")
)

// ErrNoGroups refuses a group on a queue whose shards are not streams.
var ErrNoGroups = errors.New("only a queue whose backend is a stream has groups and offsets")

// State is what a vhost's control log says.
type State struct {
	// Secret is the root of the gossip key and of the seal on forwarded messages.
	Secret  []byte             `json:"secret,omitempty"`
	Layouts map[string]*Layout `json:"layouts,omitempty"`
	// Writers are the sidecars that may publish.
	Writers []string `json:"writers,omitempty"`
	// Peers are the latest gossip addresses, the newest last.
	Peers     []string   `json:"peers,omitempty"`
	Proposals []Proposal `json:"proposals,omitempty"`
	// Discarded generations are still to be removed from the broker.
	Discarded []routing.Generation `json:"discarded,omitempty"`
	Notes     map[string][]byte    `json:"notes,omitempty"`
	// Restored is set only in a log that replaces a deleted one.
	Restored *Restored `json:"restored,omitempty"`
}

// Apply returns the state after a record. A record that it refuses leaves the
// state as it was, and the error says why.
func (s *State) Apply(r Record) (*State, error) {
	next := *s
	err := r.apply(&next)
	if err == nil {
		err = next.fits(s, r)
	}
	if err != nil {
		return s, err
	}
	return &next, nil
}

// Proposal returns the open proposal of a generation, or nil.
func (s *State) Proposal(generation string) *Proposal {
	return s.findProposal(func(p *Proposal) bool { return p.Spec.Generation.ID == generation })
}

// Seed returns the proposal for a queue's first layout, or nil.
func (s *State) Seed(queue string) *Proposal {
	return s.findProposal(func(p *Proposal) bool { return p.Queue == queue && p.From == "" })
}

func (s *State) findProposal(matches func(*Proposal) bool) *Proposal {
	for i := range s.Proposals {
		if matches(&s.Proposals[i]) {
			return &s.Proposals[i]
		}
	}
	return nil
}

func without[T any](list []T, unwanted func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), unwanted)
}

func plus[T any](list []T, items ...T) []T { return slices.Concat(list, items) }

func with[V any](entries map[string]V, key string, value V) map[string]V {
	changed := make(map[string]V, len(entries)+1)
	maps.Copy(changed, entries)
	changed[key] = value
	return changed
}

func lacking[V any](entries map[string]V, key string) map[string]V {
	changed := maps.Clone(entries)
	delete(changed, key)
	return changed
}

func (s *State) edit(queue string, change func(*Layout) error) error {
	current := s.Layouts[queue]
	if current == nil {
		return ErrNoQueue
	}
	edited := *current
	edited.copyOlds()
	if err := change(&edited); err != nil {
		return err
	}
	s.put(&edited)
	return nil
}

// copyOlds lets a copy of a layout change its old generations.
func (l *Layout) copyOlds() {
	olds := l.Olds()
	for i, old := range olds {
		olds[i] = new(*old)
	}
	l.setOlds(olds)
}

// IsVerdict reports whether an error says that the log has a record, and refused it.
func IsVerdict(err error) bool {
	verdicts := []error{ErrNoQueue, ErrExists, ErrBusy, ErrStale, ErrLocked, ErrLimit}
	return slices.ContainsFunc(verdicts, func(verdict error) bool { return errors.Is(err, verdict) })
}

// A Fold applies snapshots and restores by itself, since they depend on their offset.
func (Snapshot) apply(*State) error { return nil }

func (r Snapshot) state() *State { return r.State }

func (r Init) apply(s *State) error {
	if len(s.Secret) == 0 {
		s.Secret = r.Secret
	}
	return nil
}

func (r Peer) apply(s *State) error {
	peers := append(without(s.Peers, func(peer string) bool { return peer == r.Address }), r.Address)
	s.Peers = peers[max(0, len(peers)-maxPeers):]
	return nil
}

func (r Note) apply(s *State) error {
	s.Notes = lacking(s.Notes, r.Key)
	if len(r.Value) == 0 {
		return nil
	}
	size := len(r.Key) + len(r.Value)
	for key, value := range s.Notes {
		size += len(key) + len(value)
	}
	if size > maxNoteBytes {
		return fmt.Errorf("%w: notes take more than %d bytes", ErrLimit, maxNoteBytes)
	}
	s.Notes = with(s.Notes, r.Key, r.Value)
	return nil
}

func (r Gone) apply(s *State) error { return Register{Gone: r.Writers}.apply(s) }

// The new writer takes the place of those that are gone in the changes under way,
// since it is the same process with the same publishes.
func (r Register) apply(s *State) error {
	gone := func(writer string) bool { return writer != "" && slices.Contains(r.Gone, writer) }
	replace := func(writers []string) []string {
		writers = without(writers, func(writer string) bool { return gone(writer) || writer == r.Writer })
		if r.Writer != "" {
			writers = append(writers, r.Writer)
		}
		return writers
	}
	s.Writers = replace(s.Writers)
	for name, l := range s.Layouts {
		if !slices.ContainsFunc(l.AwaitedWriters(), gone) && !gone(l.Exclusive) {
			continue
		}
		_ = s.edit(name, func(l *Layout) error {
			for _, old := range l.Olds() {
				if slices.ContainsFunc(old.Writers, gone) {
					old.Writers = replace(old.Writers)
				}
			}
			if gone(l.Exclusive) {
				l.Exclusive = r.Writer
			}
			return nil
		})
	}
	return nil
}

// admits says why the proposal cannot open now.
func (s *State) admits(p *Proposal) error {
	current := s.Layouts[p.Queue]
	switch {
	case p.From == "" && current != nil:
		return ErrExists
	case p.From == "" && len(s.Layouts) >= MaxLayouts:
		return fmt.Errorf("%w: %d sharded queues in one vhost", ErrLimit, MaxLayouts)
	case p.From == "":
		return nil
	case current == nil:
		return ErrNoQueue
	case current.Generation.ID != p.From, current.Has(p.Spec.Generation.ID):
		return ErrStale
	case current.Swap != nil, current.Old != nil && (!p.Supersedes || !current.MaySupersede(&p.Spec.Generation)):
		return ErrBusy
	case current.Revision != p.Spec.Revision:
		return ErrStale
	}
	return nil
}

func (r Propose) apply(s *State) error {
	p := r.Proposal
	if s.Proposal(p.Spec.Generation.ID) != nil {
		return nil
	}
	if err := s.admits(p); err != nil {
		return err
	}
	// Shards that are being deleted must not come back, whether by a record that was
	// sent twice or by a new generation on the same super stream.
	proposed := &p.Spec.Generation
	if slices.ContainsFunc(s.Discarded, func(g routing.Generation) bool { return g.ID == proposed.ID || sameStream(&g, proposed) }) {
		return ErrStale
	}
	if p.From == "" && s.Seed(p.Queue) != nil {
		return ErrBusy
	}
	if len(s.Proposals) >= maxProposals {
		return fmt.Errorf("%w: %d layouts are being made", ErrLimit, maxProposals)
	}
	s.Proposals = plus(s.Proposals, *p)
	return nil
}

func (r Open) apply(s *State) error {
	p := s.Proposal(r.Generation)
	if p == nil {
		return ErrStale
	}
	if err := s.admits(p); err != nil {
		return err
	}
	opened, before := Layout{Name: p.Queue, ID: r.Generation}, p.Before
	if current := s.Layouts[p.Queue]; current != nil {
		opened, before = *current, &current.Generation
	}
	if before != nil {
		opened.leave(before, p, s.Writers)
	}
	opened.Spec = p.Spec
	opened.Kept = without(opened.Kept, func(g routing.Generation) bool { return sameStream(&g, &opened.Generation) })
	s.put(&opened)
	s.Proposals = without(s.Proposals, func(other Proposal) bool { return other.Spec.Generation.ID == r.Generation })
	s.dropProposals(func(rival *Proposal) bool { return rival.Queue == p.Queue })
	return nil
}

// leave puts a generation on its way out, behind any that already are.
func (l *Layout) leave(g *routing.Generation, p *Proposal, writers []string) {
	l.copyOlds()
	for _, old := range l.Olds() {
		// A backlog is dispatched by the newest key only if every change since has kept the promise.
		old.Finer = old.Finer && (p.Finer || g.Key.Equal(p.Spec.Generation.Key))
		// Unsharding moves the backlogs of all generations, or of none.
		old.Forced = p.Forced || old.Forced && !p.Spec.Generation.Traits().RealQueue
	}
	l.setOlds(append(l.Olds(), &Old{
		Generation: *g, Arguments: l.Arguments, Finer: p.Finer, Forced: p.Forced, Writers: writers, Rounds: l.newRounds(g),
	}))
	for _, old := range l.Superseded {
		old.Cancelled = old.Cancelled || p.Cancels
	}
}

func (l *Layout) newRounds(g *routing.Generation) map[string][]byte {
	rounds := map[string][]byte{}
	if g.Traits().Positions {
		for group := range l.Groups {
			rounds[group] = make([]byte, g.Shards)
		}
	}
	if len(rounds) == 0 {
		rounds[""] = make([]byte, g.Shards)
	}
	return rounds
}

func (r Abandon) apply(s *State) error {
	s.dropProposals(func(p *Proposal) bool { return p.Spec.Generation.ID == r.Generation })
	return nil
}

func (s *State) dropProposals(dropped func(*Proposal) bool) {
	s.Proposals = without(s.Proposals, func(p Proposal) bool {
		if !dropped(&p) {
			return false
		}
		s.discard(p.Spec.Generation)
		if p.From == "" && p.Before != nil {
			s.discardInlets(p.Before.ID, p.Spec.Inlets)
		}
		return true
	})
}

// Shares reports whether another generation, of any queue, is on the same super stream.
func (s *State) Shares(g *routing.Generation) bool {
	twin := func(other routing.Generation) bool { return other.ID != g.ID && sameStream(&other, g) }
	for _, l := range s.Layouts {
		if slices.ContainsFunc(l.Generations(), func(live *routing.Generation) bool { return twin(*live) }) || slices.ContainsFunc(l.Kept, twin) {
			return true
		}
	}
	return s.findProposal(func(p *Proposal) bool { return twin(p.Spec.Generation) }) != nil
}

func sameStream(a, b *routing.Generation) bool {
	return a.Traits().Positions && b.Traits().Positions && a.Base == b.Base
}

// discard marks a generation for removal, if it is ours alone.
func (s *State) discard(g routing.Generation) {
	if g.Disposable() && !s.Shares(&g) {
		s.Discarded = plus(s.Discarded, g)
	}
}

func (s *State) discardInlets(id string, inlets []string) {
	ours := without(inlets, func(inlet string) bool { return !strings.HasPrefix(inlet, routing.Prefix) })
	if len(ours) > 0 {
		s.Discarded = plus(s.Discarded, routing.Generation{ID: id, Backend: routing.Plain, Shards: len(ours), Queues: ours})
	}
}

func (r Swept) apply(s *State) error {
	s.Discarded = without(s.Discarded, func(g routing.Generation) bool { return g.ID == r.Generation })
	return nil
}

func (r Delete) apply(s *State) error {
	l := s.Layouts[r.Queue]
	if l == nil || l.ID != r.Generation {
		return ErrNoQueue
	}
	s.Layouts = lacking(s.Layouts, r.Queue)
	for _, g := range l.Generations() {
		s.discard(*g)
		s.dropNotes(g.ID)
	}
	for _, g := range l.Kept {
		s.discard(g)
	}
	s.discardInlets(l.ID+".inlets", l.Inlets)
	s.discardSides(l)
	s.dropProposals(func(p *Proposal) bool { return p.Queue == r.Queue })
	return nil
}

// NoteKey files a note under its generation, with which it goes.
func NoteKey(generation, key string) string { return generation + "/" + key }

func (s *State) dropNotes(generation string) {
	s.Notes = maps.Clone(s.Notes)
	maps.DeleteFunc(s.Notes, func(key string, _ []byte) bool { return strings.HasPrefix(key, NoteKey(generation, "")) })
}
