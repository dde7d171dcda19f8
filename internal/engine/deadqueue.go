package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// The broker sends what it removes from a shard to the vhost's dead queue: messages
// that expired while nobody read them, and those that a catch-all policy hit. One
// sidecar at a time passes them on as the queue itself would have, or puts them back.

const (
	deadQueuePrefetch = 512
	// clockTolerance allows for a broker whose clock is ahead of the publishing sidecar's.
	clockTolerance = 5 * time.Second
)

// needsDeadQueue reports whether the broker may dead-letter from any queue of ours.
func needsDeadQueue(state *layout.State) bool {
	for _, l := range state.Layouts {
		for _, g := range l.Generations() {
			if g.Backend == routing.Classic || g.Backend == routing.Quorum {
				return true
			}
		}
	}
	return false
}

// tendDeadQueue reads the dead queue from the first layout that can need it on.
func (v *VHost) tendDeadQueue() {
	if v.Await(v.ctx, needsDeadQueue) != nil {
		return
	}
	for failures := 0; ; failures++ {
		err := v.readDeadQueue(v.ctx, false)
		if !wait.Sleep(v.ctx, burialRetryDelay<<min(failures, 3)) {
			return
		}
		if v.log.Health() == nil {
			v.warn("read "+routing.DeadQueue, err)
		}
	}
}

// FlushDeadQueue passes on what waits in the dead queue, unless a sidecar is doing so.
func (v *VHost) FlushDeadQueue(ctx context.Context) error {
	shown, err := v.CountInlets(ctx, []string{routing.DeadQueue})
	if err != nil || shown.Messages == 0 || shown.Consumers > 0 {
		return err
	}
	return v.readDeadQueue(ctx, true)
}

func (v *VHost) readDeadQueue(ctx context.Context, toEnd bool) error {
	if err := v.topology.DeclareDeadQueue(ctx); err != nil {
		return err
	}
	account := v.engine.budget.Account()
	source := queuebackend.NewSource(queuebackend.SourceOptions{
		Dialer: v.engine.dialer, VHost: v.name, Account: account, Publisher: v.publisher, Logger: v.engine.logger, Quorum: true,
		Generation: routing.Generation{Backend: routing.Quorum, Shards: 1, Queues: []string{routing.DeadQueue}, Prefetch: deadQueuePrefetch},
	})
	defer source.Close()
	p := openPump(source, 0, account)
	if toEnd {
		p.FindEnd()
	}
	err := p.run(ctx, func(batch []backend.Delivery) error { return v.sortOutDead(ctx, batch) })
	return cmp.Or(err, p.close())
}

// removal is a message that the broker took from a shard.
type removal struct {
	backend.Delivery
	origin.Death
}

func (v *VHost) sortOutDead(ctx context.Context, batch []backend.Delivery) error {
	// The layout of a message's queue may be newer than what this sidecar has read.
	if err := v.log.Sync(ctx); err != nil {
		return err
	}
	byQueue, owners := map[*Queue][]removal{}, map[string]*Queue{}
	for _, d := range batch {
		properties := parseProperties(d.Properties)
		// Any user of the default exchange can write to any queue, so that way counts for nothing.
		if d.Exchange != routing.DeadQueue {
			continue
		}
		dropBrokerCounts(properties)
		death := origin.Revive(&d.Message, properties)
		d.Properties = properties.Append(nil)
		if _, sought := owners[death.Queue]; !sought {
			owners[death.Queue] = v.formerOwner(death.Queue)
		}
		// A deleted queue takes its messages with it.
		if q := owners[death.Queue]; q != nil {
			byQueue[q] = append(byQueue[q], removal{d, death})
		}
	}
	for q, removals := range byQueue {
		if err := q.sortOutDead(ctx, removals); err != nil && q.ctx.Err() == nil {
			return err
		}
	}
	return nil
}

// formerOwner is Owner for a shard or a front queue that may have been retired since.
func (v *VHost) formerOwner(name string) *Queue {
	if q := v.Owner(name); q != nil {
		return q
	}
	for _, q := range v.view.Load().queues {
		if q.carrier().Owns(name) {
			return q
		}
	}
	return nil
}

func (q *Queue) sortOutDead(ctx context.Context, removals []removal) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(q.ctx, cancel)()
	var dead []deadLetter
	var alive []backend.Delivery
	for _, r := range removals {
		from := &routing.Generation{Backend: routing.Quorum}
		r.Redelivered = r.Reason == origin.DeliveryLimit
		q.restore(&r.Delivery, from, r.Queue, time.Now())
		letter := deadLetter{Delivery: r.Delivery, key: q.Layout().Generation.Key, shard: r.Queue}
		switch {
		case r.Reason == origin.Rejected:
			letter.fate = consumerpool.FateRejected
		case r.Reason == origin.Expired && q.isDue(&r.Delivery):
			letter.fate = consumerpool.FateExpired
		case r.Reason == origin.OverLength:
			// Putting it back would only push out the next.
			letter.fate = consumerpool.FateOutOfTries
		default:
			alive = append(alive, r.Delivery)
			q.noteRemoval(r.Reason)
			continue
		}
		dead = append(dead, letter)
	}
	if len(dead) > 0 {
		if err := q.deadLetterAll(ctx, dead); err != nil {
			return err
		}
	}
	return q.putBack(ctx, alive)
}

// isDue reports whether the queue itself would have expired a message that a shard did.
func (q *Queue) isDue(d *backend.Delivery) bool {
	ttl, shardTTL := q.Settings().TTL, q.shardPolicies.Load().TTL
	sameTTL := shardTTL != layout.Unlimited && layout.Lower(ttl, shardTTL) == ttl
	return sameTTL || d.Expiry.Passed(time.Now().Add(clockTolerance)) || d.Expiry.At == 0 && ttl != layout.Unlimited
}

func (q *Queue) noteRemoval(reason string) {
	q.counters.late.Add(1)
	q.vhost.raise(problemPolicyConflict, q.name,
		fmt.Sprintf("a broker policy removed messages from the shards (%s) that the queue would have kept, and they were put back out of order", reason),
		`keep that policy off ^shardproxy\.`)
	if known := *q.shardPolicies.Load(); reason == origin.DeliveryLimit && known.DeliveryLimit == layout.Unlimited {
		// Without the management API this is the only sign of it, and it asks for guarded shards.
		known.DeliveryLimit = 0
		q.shardPolicies.Store(&known)
	}
}

func (q *Queue) putBack(ctx context.Context, batch []backend.Delivery) error {
	if len(batch) == 0 {
		return nil
	}
	_, err := q.republish(ctx, pointersTo(batch))
	if errors.Is(err, ErrNoShards) {
		return q.moveToRealQueue(ctx, batch)
	}
	return err
}

func pointersTo(batch []backend.Delivery) []*backend.Delivery {
	pointers := make([]*backend.Delivery, len(batch))
	for i := range batch {
		pointers[i] = &batch[i]
	}
	return pointers
}
