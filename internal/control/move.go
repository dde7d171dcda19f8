package control

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// On the way back to one ordinary queue, consumers behind sidecars drain the old
// shards, which keeps every key in order. When there are none, any sidecar or the
// command moves the shards' messages into the real queue.

const (
	// moveAfter lets the consumers' readers show up before a shard counts as unattended.
	moveAfter      = time.Second
	moveRetryDelay = time.Second
	moveJob        = "the old messages cannot be moved into the ordinary queue"
)

var errAttended = errors.New("another reader has the shard")

// mover moves the backlog of one generation, in one round.
type mover struct {
	*Queue
	layout *layout.Layout
	read   layout.Read
}

// moveBacklog carries out reconcile.MoveBacklog.
func (q *Queue) moveBacklog() {
	l := q.Layout()
	if !l.Unsharding() || l.Old.Round() == 0 {
		return
	}
	m := mover{q, l, layout.Read{
		Ref: layout.Ref{Queue: q.Name, Generation: l.Old.Generation.ID}, Round: l.Old.Round(), Group: slices.Min(slices.Collect(maps.Keys(l.Old.Rounds))),
	}}
	ctx, cancel := q.during(func(l *layout.Layout) bool { return l.IsLeaving(m.read.Generation, m.read.Round) })
	defer cancel()
	err := m.moveAll(ctx)
	if err == nil || ctx.Err() != nil || layout.IsVerdict(err) || errors.Is(err, errAttended) {
		q.Backlog.SetBlocker(moveJob, "")
		return
	}
	q.Backlog.SetBlocker(moveJob, err.Error())
	q.VHost.Warn("move the shards' messages into the ordinary queue", err)
	wait.Sleep(ctx, moveRetryDelay)
}

func (m *mover) moveAll(ctx context.Context) error {
	l, shards := m.layout, m.layout.ShardsOf(&m.layout.Old.Generation)
	if !l.Moving() {
		wait.Sleep(ctx, moveAfter)
		if ctx.Err() != nil || m.Backlog.Attended() {
			return errAttended
		}
	}
	now := m.Layout()
	if !now.IsLeaving(shards.ID, m.read.Round) {
		return nil
	}
	unfinished := now.Old.Unfinished(m.read.Group)
	backlogs, err := m.VHost.Backend(shards.Backend).Count(ctx, shards, l.Position(&shards, m.read.Group), unfinished)
	if err != nil {
		return err
	}
	if !l.Moving() && slices.ContainsFunc(backlogs, func(b backend.Backlog) bool { return b.Readers > 0 }) {
		return errAttended
	}
	pumps := m.newPumps(shards, m.read.Group)
	defer pumps.close()
	for i, shard := range unfinished {
		// An empty shard is finished like any other's, and is no reason to give up on the consumers.
		if backlogs[i].Messages == 0 && !m.Layout().Moving() {
			continue
		}
		finished := m.read
		finished.Shards = []int{shard}
		if !backlogs[i].Gone {
			pump := pumps.open(shard)
			err = m.moveShard(ctx, pump, &shards, shard)
			err = cmp.Or(err, pump.Close())
		}
		if err == nil {
			err = m.VHost.Log.Append(ctx, finished)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *mover) moveShard(ctx context.Context, pump *read.Pump, shards *backend.Shards, shard int) error {
	if !m.Layout().Moving() {
		// Being delivered to proves that no consumer reads the shard. And while we hold
		// it, the change cannot end under what begin adds to the old shards.
		patience, cancel := context.WithTimeout(ctx, moveAfter)
		defer cancel()
		if pump.AwaitTurn(patience) != nil {
			return errAttended
		}
		if err := m.begin(ctx); err != nil {
			return err
		}
	}
	pump.FindEnd()
	return pump.Run(ctx, func(batch []backend.Delivery) error {
		size := len(batch)
		if m.Settings().LimitsLength() {
			// A full queue refuses part of a batch, and the rest would be moved again at each try.
			size = 1
		}
		for part := range slices.Chunk(batch, size) {
			if err := m.moveBatch(ctx, part, shards, shard); err != nil {
				return err
			}
			pump.Ack(part)
		}
		return nil
	})
}

func (m *mover) moveBatch(ctx context.Context, batch []backend.Delivery, shards *backend.Shards, shard int) error {
	var dead []deadletter.Letter
	var alive []backend.Delivery
	for _, d := range batch {
		if origin.IsForAnotherGroup(&d.Message, m.read.Group) || m.Layout().Purge.Removed(shards.ID, shard, &d) {
			continue
		}
		read.Restore(m.Queue.Queue, shards, shard, &d, time.Now())
		letter := deadletter.Letter{Delivery: d, Fate: consumerpool.FateExpired, Key: m.layout.Old.Generation.Key, Shard: shards.Names[shard], Group: m.read.Group}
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

// begin first puts what waits in the real queue behind the old shards' messages,
// as it is newer. With consumers on the real queue there is no such order to keep.
func (m *mover) begin(ctx context.Context) error {
	v, l, begun := m.VHost, m.layout, layout.Force{Ref: m.read.Ref}
	shown, err := v.Topology.Inspect(ctx, m.Name)
	if err != nil {
		return err
	}
	if shown.Messages == 0 || shown.Consumers > 0 || l.Old.Cut || l.QueueType() == routing.StreamQueue {
		return v.Log.Append(ctx, begun)
	}
	route, pumps := m.Publishing.NewRoute(&l.Old.Generation), m.newPumps(l.InletOf(m.Name).Shards(), "")
	defer route.Close()
	defer pumps.close()
	pump := pumps.open(0)
	// The record follows while the fence is still held, so that no rival can take what we have moved for new.
	defer func() { _ = pump.Close() }()
	if err := pump.AwaitTurn(ctx); err != nil {
		return err
	}
	if err := v.Log.Sync(ctx); err != nil || m.Layout().Moving() {
		return err
	}
	pump.FindEnd()
	err = pump.Run(ctx, func(batch []backend.Delivery) error {
		var alive []backend.Delivery
		for _, d := range batch {
			read.Restore(m.Queue.Queue, &pumps.shards, 0, &d, time.Now())
			if d.Exchange == m.DeadLetters.RejectExchange {
				pump.Reject(d.ID)
			} else {
				alive = append(alive, d)
			}
		}
		return route.Republish(ctx, alive)
	})
	if err != nil {
		return err
	}
	return v.Log.Append(ctx, begun)
}
