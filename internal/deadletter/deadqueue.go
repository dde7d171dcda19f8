package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	deadQueuePrefetch = 512
	// clockTolerance allows for a broker whose clock is ahead of the publishing sidecar's.
	clockTolerance = 5 * time.Second
)

// DeadQueue reads what the broker removes from the vhost's shards: messages that expired
// while nobody read them, and those that a catch-all policy hit. One sidecar at a
// time passes them on as their own queue would have, or puts them back.
type DeadQueue struct {
	VHost  *sharded.VHost
	Queues func() []*Queue
}

// Tend reads the dead queue from the first layout that can need it on, until the vhost closes.
func (d DeadQueue) Tend() {
	v := d.VHost
	needed := func(state *layout.State) bool {
		for _, l := range state.Layouts {
			if slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return g.Traits().Exchanges }) {
				return true
			}
		}
		return len(state.Sides()) > 0
	}
	if v.Await(v.Ctx, needed) != nil {
		return
	}
	for failures := 0; ; failures++ {
		err := d.read(v.Ctx, false)
		if !wait.Sleep(v.Ctx, retryDelay<<min(failures, 3)) {
			return
		}
		if v.Log.Health() == nil {
			v.Warn("read "+routing.DeadQueue, err)
		}
	}
}

// Flush passes on what waits in the dead queue, unless a sidecar is doing so.
func (d DeadQueue) Flush(ctx context.Context) error {
	shown, err := d.VHost.Topology.Count(ctx, routing.DeadQueue)
	if err != nil || shown.Messages == 0 || shown.Consumers > 0 {
		return err
	}
	return d.read(ctx, true)
}

func (d DeadQueue) read(ctx context.Context, toEnd bool) error {
	v := d.VHost
	if err := v.Queues.DeclareDeadQueue(ctx); err != nil {
		return err
	}
	account := v.Budget.Account()
	source := v.Queues.NewSource(quorumQueue(routing.DeadQueue), backend.SourceOptions{Account: account})
	defer source.Close()
	pump := read.OpenPump(source, 0, account, nil)
	if toEnd {
		pump.FindEnd()
	}
	err := pump.Run(ctx, func(batch []backend.Delivery) error { return d.sortOut(ctx, batch) })
	return cmp.Or(err, pump.Close())
}

func quorumQueue(name string) backend.Shards {
	return backend.Shards{Names: []string{name}, Backend: routing.Quorum, Quorum: true, Prefetch: deadQueuePrefetch}
}

// removal is a message that the broker took from a shard.
type removal struct {
	backend.Delivery
	origin.Death
}

func (d DeadQueue) sortOut(ctx context.Context, batch []backend.Delivery) error {
	// The layout of a message's queue may be newer than what this sidecar has read.
	if err := d.VHost.Log.Sync(ctx); err != nil {
		return err
	}
	byQueue, owners := map[*Queue][]removal{}, map[string]*Queue{}
	for _, dead := range batch {
		// Any user of the default exchange can write to any queue, so that way counts for nothing.
		if dead.Exchange != routing.DeadQueue {
			continue
		}
		properties := dead.Parsed()
		origin.DropCounts(properties)
		death := origin.Revive(&dead.Message, properties)
		dead.Properties = properties.Append(nil)
		if _, sought := owners[death.Queue]; !sought {
			owners[death.Queue] = d.owner(death.Queue)
		}
		// A deleted queue takes its messages with it.
		if q := owners[death.Queue]; q != nil {
			byQueue[q] = append(byQueue[q], removal{dead, death})
		}
	}
	for q, removals := range byQueue {
		if err := q.sortOut(ctx, removals); err != nil && q.Ctx.Err() == nil {
			return err
		}
	}
	return nil
}

// owner also finds the queue of a shard or a front queue that has been retired since.
func (d DeadQueue) owner(shard string) *Queue {
	live := d.VHost.State().Owner(shard)
	for _, q := range d.Queues() {
		if live != nil && q.Name == live.Name || live == nil && q.Carrier().Owns(shard) {
			return q
		}
	}
	return nil
}

func (q *Queue) sortOut(ctx context.Context, removals []removal) error {
	ctx, cancel := wait.Either(ctx, q.Ctx)
	defer cancel()
	var dead []Letter
	var alive []backend.Delivery
	for _, r := range removals {
		r.Redelivered = r.Reason == origin.DeliveryLimit
		read.Restore(q.Queue.Queue, new(quorumQueue(r.Queue)), 0, &r.Delivery, time.Now())
		letter := Letter{Delivery: r.Delivery, Key: q.Layout().Generation.Key, Shard: r.Queue}
		switch {
		case r.Reason == origin.Rejected:
			letter.Fate = consumerpool.FateRejected
		case r.Reason == origin.Expired && q.isDue(&r.Delivery):
			letter.Fate = consumerpool.FateExpired
		case r.Reason == origin.OverLength:
			// Putting it back would only push out the next.
			letter.Fate = consumerpool.FateOutOfTries
		default:
			alive = append(alive, r.Delivery)
			q.noteRemoval(r.Reason)
			continue
		}
		dead = append(dead, letter)
	}
	if err := q.Send(ctx, dead); err != nil || len(alive) == 0 {
		return err
	}
	_, err := q.Republish(ctx, alive)
	if errors.Is(err, publish.ErrNoShards) {
		return q.MoveToRealQueue(ctx, alive)
	}
	return err
}

// isDue reports whether the queue itself would have expired a message that a shard did.
func (q *Queue) isDue(d *backend.Delivery) bool {
	ttl, shardTTL := q.Settings().TTL, q.ShardPolicies.Load().TTL
	sameTTL := shardTTL != layout.Unlimited && layout.Lower(ttl, shardTTL) == ttl
	return sameTTL || d.Expiry.Passed(time.Now().Add(clockTolerance)) || d.Expiry.At == 0 && ttl != layout.Unlimited
}

func (q *Queue) noteRemoval(reason string) {
	q.Counters.Late.Add(1)
	q.Raise(status.PolicyConflict,
		fmt.Sprintf("a broker policy removed messages from the shards (%s) that the queue would have kept, and they were put back out of order", reason),
		`keep that policy off ^shardproxy\.`)
	if known := *q.ShardPolicies.Load(); reason == origin.DeliveryLimit && known.DeliveryLimit == layout.Unlimited {
		// Without the management API this is the only sign of the limit, and it asks for guarded shards.
		known.DeliveryLimit = 0
		q.ShardPolicies.Store(&known)
	}
}
