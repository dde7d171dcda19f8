package simulator

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

type promise string

// Order and one holder leave out what docs/guarantees.md does: publishes that were not
// confirmed, forced changes, and a queue that is an ordinary one.
const (
	// Every publish reaches a queue, and its last copy goes only after a consumer has settled it.
	noLoss promise = "no loss"
	// One publisher's messages of one key are first delivered in order. None that comes late
	// is confirmed, and a queue refuses a writer that its change has dropped.
	inOrder promise = "order"
	// A key is unacked at one app, and under strict order one message of it. What a lost reader
	// held does not count, but what it had lent does, until the borrower loses its registration.
	// Nor does what came from the real queue, if its reader was lost with its end on the way to the log.
	oneHolder promise = "one holder"
	// A reader or a borrower that has lost its connection dispatches nothing.
	nothingStale promise = "nothing stale"
	// No message comes again as new.
	flagged promise = "redelivered flag"
	// A message comes again only after a requeue, a lost reader or borrower, a failed
	// republish, or an ack that its holder could not learn of.
	noRepeat promise = "no repeat"
	// No app holds more than it asked for.
	prefetch promise = "prefetch"
	// In a calm join or leave, a shard that stays keeps its reader and never drains.
	noPause promise = "no pause"
	// In the end every shard serves an app and every message is settled, even with gossip split.
	coverage promise = "coverage"
	// While one key hangs, all others are settled.
	othersFlow promise = "other keys flow"
	// In the end each sidecar reads its share of the shards, within one.
	balance promise = "balance"
	// In the end no change, proposal, discarded shard or swap is left.
	changesFinish promise = "changes finish"
	swapsFinish   promise = "swaps finish"
	// No change or swap begins during another, unless it is to supersede a change.
	oneChange promise = "one change at a time"
	// The shards are given up only for consumers that bypass the sidecars, and return when those have left.
	takeOver promise = "take-over"
)

// violation is a broken promise.
type violation struct {
	promise promise
	detail  string
}

func violated(broken promise, format string, arguments ...any) *violation {
	return &violation{broken, fmt.Sprintf(format, arguments...)}
}

// history is what the judge knows of one message.
type history struct {
	// copies counts its places in queues, and done says that a consumer has finished with it.
	copies int
	done   bool
	// last is the latest delivery to an app behind a sidecar.
	last *delivery
	// forwardedBy has the readers from which it was republished: an inlet's, and a shard's that set it aside.
	forwardedBy []*reader
	// unordered is set in the cases that docs/guarantees.md leaves out of the promise of order.
	unordered bool
	// duplicated says that it was republished after a failure, so that the broker may have it twice.
	duplicated bool
}

// sequence names messages that must keep their order.
type sequence struct {
	publisher *member
	order     int
}

// judge checks the promises that hold at every moment. It sees what apps and the broker
// see, the control log, and nothing else of the code under test but its status report.
type judge struct {
	world    *world
	messages []*message
	latest   map[sequence]int
	held     [orders][]*delivery
	// paused holds the readers seen draining.
	paused map[*reader]bool
	// fenced holds the generations, each with a writer, that must refuse that writer.
	fenced map[string]bool
	// enders holds the readers that sent a real queue's end to the log, by generation.
	enders map[string][]*reader
	// lateEnds holds the generations whose end reached the log after its reader was lost.
	lateEnds map[string]bool
	// mayGiveWay is set once the real queue has had an ordinary consumer.
	mayGiveWay bool
	// maySupersede is set once a command has been allowed to replace a change.
	maySupersede bool
	// tally counts what the run went through, to show that the checks had work to do.
	tally map[string]int
}

func newJudge(w *world) judge {
	return judge{
		world: w, latest: map[sequence]int{}, paused: map[*reader]bool{}, fenced: map[string]bool{},
		enders: map[string][]*reader{}, lateEnds: map[string]bool{}, tally: map[string]int{},
	}
}

func (j *judge) newMessage(publisher *member, order int) *message {
	m := &message{publisher: publisher, order: order, number: len(j.messages) + 1}
	if l := j.world.log.layout(); l != nil {
		m.unordered = isForced(l)
	}
	j.messages = append(j.messages, m)
	return m
}

// stored and removed get nil for an end mark.
func (j *judge) stored(m *message) {
	if m != nil {
		m.copies++
	}
}

func (j *judge) removed(m *message, from *queue) {
	if m == nil {
		return
	}
	m.copies--
	if m.copies == 0 && !m.done {
		j.world.fail(noLoss, "the last copy of %s left %s before any app settled it", m, from.name)
	}
}

// sharedOut gets a queue's entries up to one that goes to an ordinary consumer, which may overtake them all.
func (j *judge) sharedOut(entries []*entry) {
	for _, e := range entries {
		e.message.unordered = true
	}
}

// arrives reports whether a publish comes when its generation may have been read to its end. It has
// no place in the order then, and must not be confirmed.
func (j *judge) arrives(m *message, generation string, from *member) (late bool) {
	l := j.world.log.layout()
	if generation == "" {
		// It left before its sidecar knew of any layout. If it misses the take-over,
		// its channel's later publishes follow it through the inlet, which is not modelled.
		awaited := l == nil || l.Old != nil && l.Old.Generation.Traits().External && layout.Includes(l.Old.Writers, from.name)
		m.unordered = m.unordered || !awaited
		return false
	}
	old := l.Leaving(generation)
	isOwn := func(writer string) bool { return strings.HasPrefix(writer, from.name+".") }
	if l.Generation.ID == generation || old != nil && slices.ContainsFunc(old.Writers, isOwn) {
		return false
	}
	j.tally["late publishes"]++
	m.unordered = true
	return true
}

// reachesShard wants a queue to refuse a writer that its change has dropped. A stream has no means to.
func (j *judge) reachesShard(m *message, g *routing.Generation, writer string) {
	if j.fenced[g.ID+" "+writer] {
		j.world.fail(inOrder, "%s was stored after its writer had been dropped", m)
	}
}

// dropped takes note of the writers that a change has given up for dead.
func (j *judge) dropped(l *layout.Layout, writers []string) {
	for _, old := range l.Olds() {
		for _, writer := range writers {
			if slices.Contains(old.Writers, writer) && old.Generation.Traits().Exchanges && !l.Unsharding() {
				j.fenced[old.Generation.ID+" "+writer] = true
			}
		}
	}
}

func (j *judge) forwarded(from source) {
	m := from.message
	j.world.trace("%s forwards %s from %s", from.reader.member.name, m, from.reader.name)
	j.tally["forwarded"]++
	if len(m.forwardedBy) > 0 && from.reader.lost {
		m.duplicated = true
	}
	m.forwardedBy = append(m.forwardedBy, from.reader)
}

func (j *judge) delivered(d *delivery) {
	w, m := j.world, d.message
	w.trace("%s delivers %s from %s", d.app.name, m, d.reader.name)
	j.tally["deliveries"]++
	if d.loan != nil {
		j.tally["loans"]++
	}
	if d.lost() {
		w.fail(nothingStale, "%s came from a reader that had lost its connection", m)
	}
	if limit := d.app.consumer.Prefetch; limit > 0 && len(d.app.held) > limit {
		w.fail(prefetch, "an app with prefetch %d holds %d messages", limit, len(d.app.held))
	}
	if m.last != nil {
		j.checkRepeat(d)
	}
	if m.order != noKey {
		j.checkKey(d)
	}
	m.last = d
}

func (j *judge) checkRepeat(d *delivery) {
	w, m := j.world, d.message
	j.tally["repeats"]++
	switch {
	case m.duplicated, slices.ContainsFunc(m.forwardedBy, func(r *reader) bool { return r.lost }):
	case !d.pooled.Redelivered:
		w.fail(flagged, "%s came again as new", m)
	case !m.last.returned && !m.last.reader.lost && !m.last.loan.excusesRepeat():
		w.fail(noRepeat, "%s came again", m)
	}
}

func (j *judge) checkKey(d *delivery) {
	w, m := j.world, d.message
	line := sequence{m.publisher, m.order}
	if m.last == nil && !m.unordered && j.latest[line] > m.number {
		w.fail(inOrder, "%s came after message %d", m, j.latest[line])
	}
	j.latest[line] = max(j.latest[line], m.number)
	// The broker has taken back what a lost reader held. A repeat of finished
	// work may come from an old shard after the new ones have opened.
	counts := func(d *delivery) bool {
		return !d.settled && !d.lost() && !d.message.done && !d.message.unordered && !j.lateEnds[d.reader.shards.ID]
	}
	held := slices.DeleteFunc(j.held[m.order], func(other *delivery) bool { return !counts(other) })
	for _, other := range held {
		if counts(d) && (other.app != d.app || w.policy.Order == routing.OrderStrict) {
			w.fail(oneHolder, "%s went to an app of %s while one of %s held %s", m, d.app.name, other.app.name, other.message)
		}
	}
	j.held[m.order] = append(held, d)
	if !m.unordered {
		j.tally["ordered deliveries"]++
	}
}

func (j *judge) settled(d *delivery, outcome consumerpool.Outcome) {
	d.settled, d.returned = true, outcome != consumerpool.Acked && outcome != consumerpool.Rejected
	d.message.done = d.message.done || !d.returned
}

func (j *judge) toldEnd(by *reader) {
	if by.shards.RealQueue {
		j.enders[by.shards.ID] = append(j.enders[by.shards.ID], by)
	}
}

// noteLateEnds finds the real queues that a successor may have read past their end.
func (j *judge) noteLateEnds(was, is *layout.Layout) {
	for _, old := range is.Olds() {
		id := old.Generation.ID
		before := was.Leaving(id)
		ends := before != nil && !before.Reached(layout.Drained) && old.Reached(layout.Drained)
		if ends && slices.ContainsFunc(j.enders[id], func(r *reader) bool { return r.lost }) {
			j.lateEnds[id] = true
		}
	}
}

func (j *judge) logged(was, is *layout.Layout) {
	if was == nil {
		return
	}
	j.noteLateEnds(was, is)
	opened := was.Generation.ID != is.Generation.ID
	switch {
	case opened && (was.Old != nil && !j.maySupersede || was.Swap != nil), is.Old != nil && is.Swap != nil:
		j.world.fail(oneChange, "a change or a swap began during another")
	case opened && was.Old != nil && is.Previous().Cancelled:
		j.tally["cancellations"]++
	case opened && was.Old != nil:
		j.tally["superseded changes"]++
	case opened && is.AwaitsTakeOver() && !j.mayGiveWay:
		j.world.fail(takeOver, "the shards were given up although no consumer bypasses the sidecars")
	case opened && was.AwaitsTakeOver():
		j.tally["take-overs"]++
	case was.Old != nil && is.Unsharded():
		j.tally["unshardings"]++
	case was.Old != nil && is.Old == nil:
		j.tally["changes"]++
	case was.Swap != nil && is.Swap == nil:
		j.tally["swaps"]++
	}
	if isForced(is) && !isForced(was) {
		for _, m := range j.messages {
			m.unordered = true
		}
	}
}

func isForced(l *layout.Layout) bool {
	return slices.ContainsFunc(l.Olds(), func(old *layout.Old) bool { return old.Forced })
}

func (j *judge) watchPauses(m *member) {
	for _, r := range m.readers {
		s, pooled := r.sink.(*poolSink)
		if pooled && r.subscription.promoted && s.Shard().Holdings().Role == status.RoleDraining {
			j.paused[r] = true
		}
	}
}

// checkRealQueue wants each key in order there, as a single consumer would get them.
func (j *judge) checkRealQueue() {
	latest, seen := map[sequence]int{}, map[*message]bool{}
	for _, e := range j.world.broker.queues[queueName].entries {
		m := e.message
		line := sequence{m.publisher, m.order}
		if !seen[m] && latest[line] > m.number {
			j.world.fail(inOrder, "%s lies behind message %d in the real queue", m, latest[line])
		}
		latest[line], seen[m] = max(latest[line], m.number), true
	}
}
