package consume

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// stuckAfter is how long an app must have had a message before the status lists it.
	stuckAfter = 5 * time.Second
	// A message is in a requeue loop once it has been delivered loopDeliveries times, over stuckAfter or more.
	loopDeliveries = 10
)

// trouble is what the last look at the queue's consumers has found. It is under the Queue's lock.
// Reports use it as it is, since some apps have one made for each queue.declare.
type trouble struct {
	lookedAt time.Time
	stuck    map[string]stuckMessages
	raised   []string
}

// stuckMessages are those of one group.
type stuckMessages struct {
	// worst has the holder's, the oldest first, and then the loans.
	worst []status.Message
	count int
	// looping names the shards that have a requeue loop, and deliveries is the highest count among them.
	looping    map[string]bool
	deliveries int
}

// isStuck reports whether an app has handed a message back, or has had it for that long.
func isStuck(s consumerpool.Standing, patience time.Duration, now time.Time) bool {
	if s.Unacked && s.Deliveries == 1 {
		return now.Sub(s.FirstDelivered) >= patience
	}
	return s.Deliveries > 0
}

func (r *Readers) describeMessage(m *consumerpool.Message, now time.Time) status.Message {
	shard, standing, properties := m.Shard(), m.Standing(), m.Parsed()
	described := status.Message{
		Key: shard.Set.Key.Of(&m.Message, properties), MessageID: string(properties[wire.MessageID]),
		Generation: shard.Set.Source.ID, Shard: shard.Index, ID: m.ID, State: status.Waiting,
		Consumer: standing.Consumer, Deliveries: standing.Deliveries, Borrowed: standing.Borrowed,
	}
	if side := r.queue.Side(described.Generation); side != nil {
		described.Shard = side.Shard
	}
	if !standing.FirstDelivered.IsZero() {
		described.Member, described.Seconds = cmp.Or(standing.Borrower, r.queue.VHost.ID), now.Sub(standing.FirstDelivered).Seconds()
	}
	if standing.Unacked {
		described.State = status.Unacked
	} else if m.IsPaused() {
		described.State = status.Paused
	}
	return described
}

// byFirstDelivery puts first what apps have had for longest, and last what only an earlier reader has delivered.
func byFirstDelivery(a, b *consumerpool.Message) int {
	first, second := a.Standing().FirstDelivered, b.Standing().FirstDelivered
	if first.IsZero() || second.IsZero() {
		return second.Compare(first)
	}
	return first.Compare(second)
}

func (r *Readers) findStuck(now time.Time) (found stuckMessages) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var own, loans []*consumerpool.Message
	for m := range r.pool.Unsettled() {
		s := m.Standing()
		switch {
		case !isStuck(s, stuckAfter, now):
			continue
		case s.Borrowed:
			loans = append(loans, m)
			continue
		}
		own = append(own, m)
		if s.Deliveries >= loopDeliveries && !s.FirstDelivered.IsZero() && now.Sub(s.FirstDelivered) >= stuckAfter && !m.IsPaused() {
			if found.looping == nil {
				found.looping = map[string]bool{}
			}
			found.looping[shardName(m.Shard())], found.deliveries = true, max(found.deliveries, s.Deliveries)
		}
	}
	found.count = len(own)
	for _, messages := range [][]*consumerpool.Message{own, loans} {
		slices.SortStableFunc(messages, byFirstDelivery)
		for _, m := range messages[:min(len(messages), status.MaxStuck)] {
			described := r.describeMessage(m, now)
			described.Key, described.MessageID = status.Cut(described.Key), status.Cut(described.MessageID)
			found.worst = append(found.worst, described)
		}
	}
	return found
}

func shardName(shard *consumerpool.Shard) string { return shard.Set.Source.Names[shard.Index] }

// lookForTrouble needs the lock.
func (q *Queue) lookForTrouble(now time.Time) {
	t := &q.trouble
	if now.Sub(t.lookedAt) < meterInterval {
		return
	}
	t.lookedAt, t.stuck = now, map[string]stuckMessages{}
	var problems []status.Problem
	var loopingDeliveries int
	autoAcks := false
	for _, g := range q.groups {
		stuck := g.findStuck(now)
		t.stuck[g.spec.name], loopingDeliveries = stuck, max(loopingDeliveries, stuck.deliveries)
		autoAcks = autoAcks || slices.ContainsFunc(g.subscribers, func(s *Subscriber) bool { return s.subscription.AutoAck })
	}
	if loopingDeliveries > 0 {
		problems = append(problems, status.Problem{
			Code: status.RequeueLoop, Cause: fmt.Sprintf("a message has been delivered %d times, and apps keep handing it back", loopingDeliveries),
			Remedy: "`shardproxy status` names it and `shardproxy park NAME` moves it away; `max_deliveries` and `retry_delay` end such loops",
		})
	}
	if autoAcks && q.Layout().Order != routing.OrderNone {
		problems = append(problems, status.Problem{
			Code: status.AutoAck, Cause: "a consumer uses auto-ack, so a key's order ends at delivery: its next message goes out while the app still works on the last",
			Remedy: "have the app ack after its work (in NestJS, `noAck: false`), or set `order: none` if order does not matter",
		})
	}
	if len(q.Pauses()) > 0 && q.VHost.Peers.HasOlderPeers() {
		problems = append(problems, status.Problem{
			Code: status.PauseIgnored, Cause: "sidecars of the first release consume in this pool, and they deliver what is paused", Remedy: "upgrade or stop them",
		})
	}
	q.replaceProblems(problems)
}

func (q *Queue) replaceProblems(problems []status.Problem) {
	var raised []string
	for _, problem := range problems {
		q.Raise(problem.Code, problem.Cause, problem.Remedy)
		raised = append(raised, problem.Code)
	}
	for _, code := range q.trouble.raised {
		if !slices.Contains(raised, code) {
			q.Resolve(code)
		}
	}
	q.trouble.raised = raised
}

// DescribeTrouble adds a group's stuck messages to its report, as of a moment ago.
func (q *Queue) DescribeTrouble(report *status.QueueReport) {
	q.mu.Lock()
	defer q.mu.Unlock()
	stuck := q.trouble.stuck[report.Group]
	report.Stuck, report.StuckMessages = stuck.worst, stuck.count
	for _, g := range report.Places() {
		for i := range g.Shards {
			g.Shards[i].Looping = stuck.looping[g.Shards[i].Name]
		}
	}
}
