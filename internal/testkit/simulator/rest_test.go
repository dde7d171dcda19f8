package simulator

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

const (
	// restLimit is how long a pool gets to come to rest once the faults end.
	restLimit = 10 * time.Minute
	// restTime outlasts the wait of a standby that the broker promoted.
	restTime = 10 * second
)

// rest runs until the promises that take time have held for a span on end.
func (w *world) rest(wantBalance bool, span time.Duration) {
	giveUpAt, restlessAt := w.elapsed+restLimit, w.elapsed
	for w.violation == nil && w.elapsed-restlessAt < span {
		w.trickle()
		w.skipProposalLifetime()
		w.runFor(second)
		unrest := w.unrest(wantBalance)
		if unrest == nil {
			continue
		}
		restlessAt = w.elapsed
		if w.elapsed > giveUpAt {
			w.fail(unrest.promise, "%s", unrest.detail)
		}
	}
}

// trickle puts a message with no key into each idle shard, since only a
// delivery tells a queue's reader that it is active.
func (w *world) trickle() {
	l := w.log.layout()
	if l == nil {
		return
	}
	for _, name := range l.Generation.ShardNames() {
		if shard := w.broker.queues[name]; len(shard.entries) == 0 {
			shard.append(entry{message: w.judge.newMessage(nil, noKey)})
		}
	}
}

// skipProposalLifetime puts the clocks forward when a proposal has been left
// behind, which saves simulating the minutes until the pool may abandon it.
func (w *world) skipProposalLifetime() {
	isLeft := func(at time.Time) bool {
		age := w.now().Sub(at)
		return age > restTime && age < reconcile.ProposalLifetime
	}
	state := w.log.fold.State
	if l := w.log.layout(); l != nil && l.Swap != nil {
		// A fence would seem to have leaked.
		return
	}
	if slices.ContainsFunc(state.Proposals, func(p layout.Proposal) bool { return isLeft(p.At) }) ||
		slices.ContainsFunc(state.Sides(), func(s layout.Side) bool { return s.Stage == layout.SideAnnounced && isLeft(s.At) }) {
		w.skipped += reconcile.ProposalLifetime
	}
}

// unrest names a promise that holds only in the end and does not hold yet.
func (w *world) unrest(wantBalance bool) *violation {
	state, l := w.log.fold.State, w.log.layout()
	switch {
	case l == nil || l.Old != nil || len(state.Proposals)+len(state.Discarded) > 0:
		return violated(changesFinish, "a layout change is still under way")
	case len(state.Sides()) > 0:
		return violated(coverage, "a side queue is left")
	case l.Swap != nil:
		return violated(swapsFinish, "a swap is still under way")
	case l.HasRealQueue() && !l.Unsharded() && l.AwaitsTakeOver() != (len(w.bypassers) > 0):
		return violated(takeOver, "%d consumers bypass the sidecars, and the backend is %s", len(w.bypassers), l.Generation.Backend)
	}
	held := map[*member]int{}
	for shard, r := range w.activeReaders() {
		if r == nil || r.lost || len(r.member.apps) == 0 {
			return violated(coverage, "no reader of shard %d serves an app", shard)
		}
		held[r.member]++
	}
	for _, m := range w.judge.messages {
		if m.copies > 0 && !m.done && m.order != noKey {
			return violated(coverage, "%s is stored, and no app has settled it", m)
		}
	}
	if !wantBalance || l.Generation.Traits().External {
		return nil
	}
	return w.imbalance(held, l.Generation.Shards)
}

// activeReaders lists a reader that the broker serves, or nil, for each shard of the current generation.
func (w *world) activeReaders() []*reader {
	g := &w.log.layout().Generation
	readers := make([]*reader, g.Shards)
	for shard, name := range g.ShardNames() {
		q := w.broker.queues[name]
		for _, s := range append(slices.Clone(q.ordinary), q.active()) {
			if s != nil && s.reader != nil {
				readers[shard] = s.reader
			}
		}
	}
	return readers
}

func (w *world) imbalance(held map[*member]int, shards int) *violation {
	apps := 0
	for _, m := range w.members {
		apps += len(m.apps)
	}
	for _, m := range w.members {
		if excess := held[m]*apps - shards*len(m.apps); excess >= apps || excess <= -apps {
			return violated(balance, "%s reads %d of %d shards for %d of %d apps", m.name, held[m], shards, len(m.apps), apps)
		}
	}
	return nil
}
