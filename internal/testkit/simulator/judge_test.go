package simulator

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

type promise string

const (
	noLoss        promise = "no loss"
	inOrder       promise = "order"
	oneHolder     promise = "one holder"
	nothingStale  promise = "nothing stale"
	flagged       promise = "redelivered flag"
	noRepeat      promise = "no repeat without a fault"
	prefetch      promise = "prefetch"
	noPause       promise = "shards that stay never pause"
	coverage      promise = "coverage"
	balance       promise = "balance"
	changesFinish promise = "changes finish"
	oneChange     promise = "one change at a time"
)

// sequence names messages that must keep their order.
type sequence struct {
	publisher *sidecar
	order     int
}

// judge sees what apps and the broker see, and nothing of the code under test
// but its status report.
type judge struct {
	world    *world
	messages []*message
	latest   map[sequence]int
	held     [orders][]*delivery
	// paused holds the readers seen draining.
	paused map[*reader]bool
	tally
}

// tally counts what a run went through, to show that the checks had work to do.
type tally struct{ deliveries, repeats, changes int }

func newJudge(w *world) judge {
	return judge{world: w, latest: map[sequence]int{}, paused: map[*reader]bool{}}
}

func (j *judge) newMessage(publisher *sidecar, order int) *message {
	m := &message{publisher: publisher, order: order, number: len(j.messages) + 1}
	j.messages = append(j.messages, m)
	return m
}

func (m *message) String() string { return fmt.Sprintf("message %d of order %d", m.number, m.order) }

func (j *judge) delivered(d *delivery) {
	w, m := j.world, d.message
	if w.tracing {
		w.trace("%s delivers %s from %s", d.app.name, m, d.reader.name)
	}
	j.deliveries++
	if d.reader.lost {
		w.fail(nothingStale, "%s came from a reader that had lost its connection", m)
	}
	if limit := d.app.consumer.Prefetch; limit > 0 && len(d.app.held) > limit {
		w.fail(prefetch, "an app with prefetch %d holds %d messages", limit, len(d.app.held))
	}
	if m.last != nil {
		j.checkRepeat(d)
	}
	if d.repeat = m.done; m.order != noKey {
		j.checkKey(d)
	}
	m.last = d
}

func (j *judge) checkRepeat(d *delivery) {
	w, m := j.world, d.message
	j.repeats++
	if !d.pooled.Redelivered {
		w.fail(flagged, "%s came again as new", m)
	}
	if handedBack := m.last.settled && (!m.done || m.last.repeat); !handedBack && !m.last.reader.lost {
		w.fail(noRepeat, "%s came again", m)
	}
}

func (j *judge) checkKey(d *delivery) {
	w, m := j.world, d.message
	if line := (sequence{m.publisher, m.order}); m.last == nil {
		if j.latest[line] > m.number {
			w.fail(inOrder, "%s came after message %d", m, j.latest[line])
		}
		j.latest[line] = m.number
	}
	// The broker has taken back what a lost reader held. A repeat of finished
	// work may come from an old shard after the new ones have opened.
	held := slices.DeleteFunc(j.held[m.order], func(other *delivery) bool { return other.settled || other.reader.lost || other.message.done })
	for _, other := range held {
		if !d.repeat && (other.app != d.app || w.order == routing.OrderStrict) {
			w.fail(oneHolder, "%s went to an app of %s while one of %s held %s", m, d.app.name, other.app.name, other.message)
		}
	}
	j.held[m.order] = append(held, d)
}

func (j *judge) settled(d *delivery, outcome consumerpool.Outcome) {
	d.settled = true
	if outcome == consumerpool.Acked || outcome == consumerpool.Rejected {
		d.message.done, d.repeat = true, false
	} else {
		d.repeat = true
	}
}

func (j *judge) settledUpstream(m *message) {
	if m != nil && !m.done {
		j.world.fail(noLoss, "%s was acked to the broker before any app settled it", m)
	}
}

func (j *judge) logged(before, after *layout.State) {
	was, is := before.Layouts[queueName], after.Layouts[queueName]
	switch {
	case was == nil:
	case was.Old != nil && was.Generation.ID != is.Generation.ID:
		j.world.fail(oneChange, "%s opened while %s was still being left", is.Generation.ID, was.Old.Generation.ID)
	case was.Old != nil && is.Old == nil:
		j.changes++
	}
}

func (j *judge) watchPauses(s *sidecar) {
	for _, r := range s.readers {
		if r.promoted && r.subscription.Shard().Holdings().Role == status.RoleDraining {
			j.paused[r] = true
		}
	}
}

// activeReaders lists whom the broker serves on each shard of the current generation.
func (w *world) activeReaders() []*reader {
	var readers []*reader
	for _, name := range w.log.fold.State.Layouts[queueName].Generation.ShardNames() {
		readers = append(readers, w.broker.shards[name].active())
	}
	return readers
}

// unrest names a promise that holds only in the end and does not hold yet.
func (w *world) unrest(wantBalance bool) *violation {
	state := w.log.fold.State
	l := state.Layouts[queueName]
	if l == nil || l.Old != nil || len(state.Proposals)+len(state.Discarded) > 0 {
		return &violation{changesFinish, "a layout change is still under way"}
	}
	held := map[*sidecar]int{}
	for shard, r := range w.activeReaders() {
		if r == nil || r.lost || len(r.sidecar.apps) == 0 {
			return &violation{coverage, fmt.Sprintf("no reader of shard %d feeds an app", shard)}
		}
		held[r.sidecar]++
	}
	for _, m := range w.judge.messages {
		if m.confirmed && !m.done && m.order != noKey {
			return &violation{noLoss, fmt.Sprintf("%s was confirmed, and no app has settled it", m)}
		}
	}
	if !wantBalance {
		return nil
	}
	return w.imbalance(held, l.Generation.Shards)
}

func (w *world) imbalance(held map[*sidecar]int, shards int) *violation {
	apps := 0
	for _, s := range w.sidecars {
		apps += len(s.apps)
	}
	for _, s := range w.sidecars {
		if excess := held[s]*apps - shards*len(s.apps); excess >= apps || excess <= -apps {
			return &violation{balance, fmt.Sprintf("%s reads %d of %d shards for %d of %d apps", s.name, held[s], shards, len(s.apps), apps)}
		}
	}
	return nil
}
