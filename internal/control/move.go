package control

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	moveRetryDelay = time.Second
	moveJob        = "the old messages cannot be moved into the ordinary queue"
)

// mover carries out the actions of a reconcile.Move.
type mover struct {
	*Queue
	// shard and realQueue are nil unless they are held.
	shard, realQueue *heldShard
}

type heldShard struct {
	*read.Pump
	pumps *pumps
	reconcile.HoldShard
}

func (q *Queue) hold(a reconcile.HoldShard) *heldShard {
	pumps := q.newPumps(a.Source, a.Group)
	return &heldShard{pumps.open(a.Shard), pumps, a}
}

// release returns nil when the broker has all the acks.
func release(held **heldShard) error {
	h := *held
	if h == nil {
		return nil
	}
	*held = nil
	defer h.pumps.close()
	return h.Close()
}

// moveBacklog carries out reconcile.MoveBacklog.
func (q *Queue) moveBacklog() {
	old := q.Layout().Old
	if old == nil {
		return
	}
	ctx, cancel := q.during(func(l *layout.Layout) bool { return l.Unsharding() && l.IsLeaving(old.Generation.ID, old.Round()) })
	defer cancel()
	m := &mover{Queue: q}
	err := q.Control.runWith(ctx, q, &reconcile.Move{}, m.do)
	// After a failure, the broker takes back what was not moved.
	_, _ = release(&m.realQueue), release(&m.shard)
	if err == nil || ctx.Err() != nil || layout.IsVerdict(err) {
		q.Backlog.SetBlocker(moveJob, "")
		return
	}
	q.Backlog.SetBlocker(moveJob, err.Error())
	q.VHost.Warn("move the shards' messages into the ordinary queue", err)
	wait.Sleep(ctx, moveRetryDelay)
}

func (m *mover) do(ctx context.Context, q *Queue, action reconcile.Action) (_ reconcile.Observation, err error) {
	switch a := action.(type) {
	case reconcile.Pause:
		wait.Sleep(ctx, time.Duration(a))
		err = ctx.Err()
	case reconcile.HoldShard:
		m.shard = q.hold(a)
		patience, cancel := context.WithTimeout(ctx, a.Patience)
		defer cancel()
		if a.Patience > 0 && m.shard.AwaitTurn(patience) != nil {
			return reconcile.ShardAttended{}, nil
		}
	case reconcile.MoveShard:
		due, err := m.moveShard(ctx, a)
		err = cmp.Or(err, release(&m.shard))
		if due == "" {
			return nil, err
		}
		return reconcile.SideIsDue(due), err
	case reconcile.HoldRealQueue:
		m.realQueue = q.hold(reconcile.HoldShard{Source: a.Source})
		err = m.realQueue.AwaitTurn(ctx)
		if err == nil {
			err = q.VHost.Log.Sync(ctx)
		}
	case reconcile.EmptyRealQueue:
		err = m.emptyRealQueue(ctx, a.To)
	case reconcile.ReleaseRealQueue:
		// What comes back for a lost ack is in the shards too.
		_ = release(&m.realQueue)
	default:
		return q.Control.do(ctx, q, action)
	}
	return nil, err
}

// errSideIsDue ends the reading of a shard with the rest of a batch unacked.
var errSideIsDue = errors.New("a side queue must be moved first")

// moveShard returns the ID of a side queue if it has stopped for one.
func (m *mover) moveShard(ctx context.Context, a reconcile.MoveShard) (due string, err error) {
	m.shard.FindEnd()
	err = m.shard.Run(ctx, func(batch []backend.Delivery) error {
		for i := 0; i < len(batch) && len(a.Behind) > 0; i++ {
			due = m.passing(a.Behind, batch[i])
			if due != "" {
				batch = batch[:i]
			}
		}
		size := max(1, len(batch))
		if a.OneByOne {
			size = 1
		}
		for part := range slices.Chunk(batch, size) {
			if err := m.moveBatch(ctx, part, a.Key); err != nil {
				return err
			}
			m.shard.Ack(part)
		}
		if due != "" {
			return errSideIsDue
		}
		return nil
	})
	if errors.Is(err, errSideIsDue) {
		return due, nil
	}
	return "", err
}

func (m *mover) passing(behind reconcile.Behind, d backend.Delivery) string {
	shards := &m.shard.Source
	found := read.Restore(m.Queue.Queue, shards, m.shard.Shard, &d, time.Now())
	keyBy := func(key routing.Key) uint64 { return layout.KeyHash(key.Of(&d.Message, &found.Properties)) }
	return behind.Passing(keyBy, func() string { return read.Identity(shards, &d) })
}

func (m *mover) moveBatch(ctx context.Context, batch []backend.Delivery, key routing.Key) error {
	shards, shard, group := &m.shard.Source, m.shard.Shard, m.shard.Group
	var dead []deadletter.Letter
	var alive []backend.Delivery
	for _, d := range batch {
		if origin.IsForAnotherGroup(&d.Message, group) || m.Layout().Purge.Removed(shards.ID, shard, &d) {
			continue
		}
		read.Restore(m.Queue.Queue, shards, shard, &d, time.Now())
		letter := deadletter.Letter{Delivery: d, Fate: consumerpool.FateExpired, Key: key, Shard: shards.Names[shard], Group: group}
		if d.Undecodable != nil {
			letter.Fate = consumerpool.FateUndecodable
		}
		if d.Undecodable != nil || d.Expiry.Passed(time.Now()) {
			dead = append(dead, letter)
		} else {
			alive = append(alive, d)
		}
	}
	if err := m.DeadLetters.Send(ctx, dead); err != nil {
		return err
	}
	return m.DeadLetters.MoveToRealQueue(ctx, alive)
}

func (m *mover) emptyRealQueue(ctx context.Context, to *routing.Generation) error {
	route, held := m.Publishing.NewRoute(to), m.realQueue
	defer route.Close()
	held.FindEnd()
	return held.Run(ctx, func(batch []backend.Delivery) error {
		var alive []backend.Delivery
		for _, d := range batch {
			read.Restore(m.Queue.Queue, &held.Source, 0, &d, time.Now())
			if d.Exchange == m.DeadLetters.RejectExchange {
				held.Reject(d.ID)
			} else {
				alive = append(alive, d)
			}
		}
		return route.Republish(ctx, alive)
	})
}
