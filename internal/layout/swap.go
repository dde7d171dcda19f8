package layout

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Swap moves the bindings of some inlets to another, which is forwarded only
// once they are empty. It excludes a layout change.
type Swap struct {
	ID       string    `json:"id"`
	From     []string  `json:"from,omitempty"`
	To       string    `json:"to,omitempty"`
	Bindings []Binding `json:"bindings,omitempty"`
	// Keep leaves the old queues as inlets, since the sharding plugin may bind them again.
	Keep   bool `json:"keep,omitempty"`
	Sealed bool `json:"sealed,omitempty"`
}

// Binding leads from an exchange to an inlet.
type Binding struct {
	Exchange  string     `json:"exchange"`
	Queue     string     `json:"queue"`
	Key       string     `json:"key,omitempty"`
	Arguments wire.Table `json:"arguments,omitempty"`
}

func (s *Swap) valid() bool {
	malformed := func(b Binding) bool { return b.Arguments.Validate() != nil }
	return s != nil && s.ID != "" && len(s.From) <= routing.MaxShards && !slices.ContainsFunc(s.Bindings, malformed)
}

func (s *Swap) forwarded() []string {
	if s.Sealed {
		return nil
	}
	return s.From
}

func (r BeginSwap) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		switch {
		case l.Swap != nil && l.Swap.ID == r.Swap.ID:
			return nil
		case l.Old != nil || l.Swap != nil:
			return ErrBusy
		case l.Generation.ID != r.Generation || l.Generation.Traits().External || r.Swap.To == "" || slices.Contains(r.Swap.From, r.Swap.To):
			return ErrStale
		case !slices.ContainsFunc(r.Swap.From, func(queue string) bool { return slices.Contains(l.Inlets, queue) }):
			return ErrStale
		}
		l.Swap = r.Swap
		return nil
	})
}

func (r Seal) editSwap(s *State, change func(l *Layout, swap Swap)) error {
	return s.edit(r.Queue, func(l *Layout) error {
		if l.Swap == nil || l.Swap.ID != r.Swap.ID {
			return ErrStale
		}
		change(l, *l.Swap)
		return nil
	})
}

func (r Seal) setSealed(s *State, sealed bool) error {
	return r.editSwap(s, func(l *Layout, swap Swap) { swap.Sealed, l.Swap = sealed, &swap })
}

func (r Seal) apply(s *State) error   { return r.setSealed(s, true) }
func (r Unseal) apply(s *State) error { return Seal(r).setSealed(s, false) }

func (r Swapped) apply(s *State) error {
	return Seal(r).editSwap(s, func(l *Layout, swap Swap) {
		others := without(l.Inlets, func(inlet string) bool { return inlet == swap.To || slices.Contains(swap.From, inlet) })
		if swap.Keep {
			others = plus(swap.From, others...)
		} else {
			s.Discarded = plus(s.Discarded, routing.Generation{ID: swap.ID, Backend: routing.Plain, Shards: len(swap.From), Queues: swap.From})
		}
		l.Inlets, l.Swap = plus(others, swap.To), nil
		l.Revision++
	})
}
