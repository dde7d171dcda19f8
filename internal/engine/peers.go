package engine

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	collectTimeout = 2 * time.Second
	// Backlogs are polled when somebody asks for them, at most this often.
	backlogFreshness = 500 * time.Millisecond
	backlogLifetime  = 5 * time.Second
	// pollPatience keeps a slow broker from holding up a readiness probe.
	pollPatience = 500 * time.Millisecond
)

// peerReport is what members send each other on request.
type peerReport struct {
	status.Report
	// Sequences holds each reading's latest message, by layout id and group.
	Sequences map[string]uint64 `json:"sequences"`
	// Forwarding holds the number of messages on their way from the inlet, by layout id.
	Forwarding map[string]int `json:"forwarding,omitempty"`
	// Next holds the first offset that has not been read, by partition and group.
	Next map[string]uint64 `json:"next,omitempty"`
}

// PeerReport answers a peer's request.
func (e *Engine) PeerReport() []byte {
	report := peerReport{Report: e.Report(), Sequences: map[string]uint64{}, Forwarding: map[string]int{}, Next: map[string]uint64{}}
	for _, q := range e.queues() {
		q.mu.Lock()
		for _, r := range q.readings {
			r.addToPeerReport(&report)
		}
		q.mu.Unlock()
	}
	// Nothing in a report can fail to encode.
	encoded, _ := json.Marshal(report)
	return encoded
}

func (r *reading) addToPeerReport(report *peerReport) {
	id := r.queue.Layout().ID
	if r.forwarder != nil {
		report.Forwarding[id] = r.forwarder.holds()
		return
	}
	report.Sequences[id+"/"+r.spec.name] = r.group.Sequence()
	for _, f := range r.feeds {
		for shard, next := range f.next {
			if f.streamed && next > 0 {
				report.Next[f.generation.ShardName(shard)+"/"+r.spec.name] = next
			}
		}
	}
}

// collect asks the peers for their reports. The larger the pool, the longer an
// answer is used again, unless a fresh one is needed.
func (e *Engine) collect(ctx context.Context, fresh bool) []peerReport {
	p := &e.pool
	gossip, peers := p.gossip.Load(), p.size()-1
	if gossip == nil || peers == 0 {
		return nil
	}
	asked := time.Now()
	if !fresh {
		asked = asked.Add(-min(time.Duration(peers*peers)*time.Millisecond, time.Minute))
	}
	p.collecting.Lock()
	defer p.collecting.Unlock()
	if p.collectedAt.After(asked) {
		return p.collected
	}
	ctx, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	p.collected, p.collectedAt = nil, time.Now()
	for member, encoded := range (*gossip).Collect(ctx) {
		var report peerReport
		if member != e.member && json.Unmarshal(encoded, &report) == nil {
			p.collected = append(p.collected, report)
		}
	}
	return p.collected
}

// peerReports asks only when some peer reads the queue or forwards its inlet.
func (q *Queue) peerReports(ctx context.Context, fresh bool) []peerReport {
	read := q.isForwardedElsewhere()
	q.peerClaims(func(string, consumerpool.Claim) { read = true })
	if !read {
		return nil
	}
	return q.vhost.engine.collect(ctx, fresh)
}

func (q *Queue) eachPeerReport(peers []peerReport, visit func(*peerReport, *status.QueueReport)) {
	for i := range peers {
		for j := range peers[i].Queues {
			if report := &peers[i].Queues[j]; report.VHost == q.vhost.name && report.Name == q.name {
				visit(&peers[i], report)
			}
		}
	}
}

// PoolReports describes every member that answers, this one first.
func (e *Engine) PoolReports(ctx context.Context) []status.Report {
	e.PollBacklogs(true)
	reports := []status.Report{e.Report()}
	for _, peer := range e.collect(ctx, false) {
		reports = append(reports, peer.Report)
	}
	return reconcileBacklogs(reports)
}

// PollBacklogs asks the broker for the backlogs that the next Report shows: of
// every shard, or only of those that no peer owns. It does not wait for long.
func (e *Engine) PollBacklogs(everything bool) {
	done := make(chan struct{})
	if e.ctx.Err() != nil || !e.polling.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer close(done)
		defer e.polling.Store(false)
		ctx, cancel := context.WithTimeout(e.ctx, backlogLifetime)
		defer cancel()
		for _, q := range e.queues() {
			q.PollBacklogs(ctx, everything)
		}
	}()
	select {
	case <-done:
	case <-time.After(pollPatience):
	}
}

// PollBacklogs asks the broker for the backlogs that the next Report shows. One
// that cannot be had shows as unknown.
func (q *Queue) PollBacklogs(ctx context.Context, everything bool) {
	l := q.Layout()
	q.mu.Lock()
	groups := q.groups(l)
	fresh := time.Since(q.polledAt) < backlogFreshness && (q.polledAll || !everything)
	q.mu.Unlock()
	if fresh || q.vhost.log.Health() != nil {
		return
	}
	backlogs := map[backlogKey]backlog{}
	for _, g := range l.Generations() {
		for _, group := range groups {
			shards := q.shardsToPoll(g, group, everything)
			polled, _ := q.poll(ctx, l, g, group, shards)
			for i, b := range polled {
				backlogs[backlogKey{g.ID, group, shards[i]}] = b
			}
		}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.backlogs, q.polledAt, q.polledAll = backlogs, time.Now(), everything
}

func (q *Queue) shardsToPoll(g *routing.Generation, group string, everything bool) []int {
	shards := map[int]bool{}
	for shard := range g.Shards {
		shards[shard] = true
	}
	if !everything {
		key := unitKey(q.Layout(), g, group)
		for _, claims := range q.vhost.engine.pool.claims() {
			for _, shard := range claims[key].Owned {
				delete(shards, shard)
			}
		}
	}
	return slices.Sorted(maps.Keys(shards))
}
