package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// On the way back to one ordinary queue, consumers behind sidecars drain the old
// shards, which keeps every key in order. When there are none, any sidecar or the
// command moves the shards' messages into the real queue.

const (
	// moveAfter lets the consumers' readers show up before a shard counts as unattended.
	moveAfter = time.Second
	// movePause is how long publishes wait for a move, since they would get ahead of it.
	movePause = 30 * time.Second
)

// startMoving runs move in the background, unless it is running or not needed.
func (q *Queue) startMoving() {
	l := q.Layout()
	if !l.Unsharding() || l.Old.Round() == 0 || !l.Moving() && q.isAttended() || q.moving.Swap(true) {
		return
	}
	q.vhost.tasks.Go(func() {
		defer q.moving.Store(false)
		ctx, cancel := context.WithCancel(q.ctx)
		defer cancel()
		q.vhost.tasks.Go(func() {
			defer cancel()
			_ = q.vhost.Await(ctx, func(*layout.State) bool {
				old := q.Layout().Old
				return old == nil || old.Generation.ID != l.Old.Generation.ID || old.Round() != l.Old.Round()
			})
		})
		err := q.move(ctx, l)
		if err == nil || ctx.Err() != nil || layout.IsVerdict(err) {
			q.moveFailure.Store(nil)
			return
		}
		q.moveFailure.Store(new(err.Error()))
		q.vhost.warn("move the shards' messages into the ordinary queue", err)
		wait.Sleep(ctx, time.Second)
	})
}

func (q *Queue) isAttended() bool { return q.hasSubscribers() || q.peerConsumers() > 0 }

func (q *Queue) move(ctx context.Context, l *layout.Layout) error {
	old := &l.Old.Generation
	group := slices.Min(slices.Collect(maps.Keys(l.Old.Rounds)))
	if !l.Moving() && (!wait.Sleep(ctx, moveAfter) || q.isAttended()) {
		return nil
	}
	unfinished := q.Layout().Old.UnfinishedIn(old.ID, group)
	backlogs, err := q.poll(ctx, l, old, group, unfinished)
	if err != nil {
		return err
	}
	hasReader := func(b backlog) bool { return b.readers > 0 }
	if !l.Moving() && slices.ContainsFunc(backlogs, hasReader) {
		return nil
	}
	account := q.vhost.engine.budget.Account()
	source := q.newSource(l, old, groupSpec{name: group}, account, nil)
	defer source.Close()
	for i, shard := range unfinished {
		// An empty shard is finished like any other's, and is no reason to give up on the consumers.
		if backlogs[i].messages == 0 && !q.Layout().Moving() {
			continue
		}
		p := openPump(source, shard, account)
		err := q.moveShard(ctx, l, p, shard, group)
		if err = cmp.Or(err, p.close()); errors.Is(err, errAttended) {
			return nil
		} else if err != nil {
			return err
		}
		read := layout.Read{Ref: layout.Ref{Queue: q.name, Generation: old.ID}, Group: group, Round: l.Old.Round(), Shards: []int{shard}}
		if err := q.vhost.log.Append(ctx, read); err != nil {
			return err
		}
	}
	return nil
}

var errAttended = errors.New("another reader has the shard")

func (q *Queue) moveShard(ctx context.Context, l *layout.Layout, p *pump, shard int, group string) error {
	old := &l.Old.Generation
	if !q.Layout().Moving() {
		// Being delivered to proves that no consumer reads the shard. And while we hold
		// it, the change cannot end under what beginMove adds to the old shards.
		patience, cancel := context.WithTimeout(ctx, moveAfter)
		defer cancel()
		if p.await(patience, func() bool { return p.active }) != nil {
			return errAttended
		}
		if err := q.beginMove(ctx, l); err != nil {
			return err
		}
	}
	p.FindEnd()
	return p.run(ctx, func(batch []backend.Delivery) error {
		var dead []deadLetter
		var alive []backend.Delivery
		for _, d := range batch {
			if isForAnotherGroup(&d.Message, group) || wasPurged(q.Layout().Purge, old.ID, shard, &d) {
				continue
			}
			q.restore(&d, old, old.ShardName(shard), time.Now())
			letter := deadLetter{Delivery: d, fate: consumerpool.FateExpired, key: old.Key, shard: old.ShardName(shard), group: group}
			switch {
			case d.Undecodable != nil:
				letter.fate = consumerpool.FateUndecodable
				dead = append(dead, letter)
			case d.Expiry.Passed(time.Now()):
				dead = append(dead, letter)
			default:
				alive = append(alive, d)
			}
		}
		if len(dead) > 0 {
			if err := q.deadLetterAll(ctx, dead); err != nil {
				return err
			}
		}
		return q.moveToRealQueue(ctx, alive)
	})
}

// beginMove first puts what waits in the real queue behind the old shards' messages,
// as it is newer. With consumers on the real queue there is no such order to keep.
func (q *Queue) beginMove(ctx context.Context, l *layout.Layout) error {
	v := q.vhost
	begin := layout.Force{Ref: layout.Ref{Queue: q.name, Generation: l.Old.Generation.ID}}
	shown, err := v.inspect(ctx, q.name)
	if err != nil {
		return err
	}
	if shown.Messages == 0 || shown.Consumers > 0 || l.Old.Cut || l.QueueType() == routing.Stream {
		return v.log.Append(ctx, begin)
	}
	account, route := v.engine.budget.Account(), newRoute(q, &l.Old.Generation)
	defer route.closeWriter()
	inlet := borrow(l.ID+inletSuffix, routing.Plain, l.Generation.Key, []string{q.name})
	source := q.newSource(l, inlet, groupSpec{}, account, nil)
	defer source.Close()
	p := openPump(source, 0, account)
	// The record follows while the fence is still held, so that no rival can take what we have moved for new.
	defer func() { _ = p.close() }()
	if err := p.await(ctx, func() bool { return p.active }); err != nil {
		return err
	}
	if err := v.log.Sync(ctx); err != nil || q.Layout().Moving() {
		return err
	}
	p.FindEnd()
	err = p.run(ctx, func(batch []backend.Delivery) error {
		for i := range batch {
			q.restore(&batch[i], inlet, q.name, time.Now())
		}
		_, err := q.sendBy(ctx, route, pointersTo(batch))
		return err
	})
	if err != nil {
		return err
	}
	return v.log.Append(ctx, begin)
}

// moveToRealQueue keeps each message's routing key, properties and time of expiry.
// Only those that came by the default exchange can keep their exchange.
func (q *Queue) moveToRealQueue(ctx context.Context, batch []backend.Delivery) error {
	v := q.vhost
	var run []wire.Message
	var byName bool
	send := func() error {
		messages := run
		run = nil
		switch {
		case len(messages) == 0:
			return nil
		case byName:
			return cmp.Or(v.publisher.PublishAll(ctx, "", messages)...)
		}
		return cmp.Or(q.sendToRealQueue(ctx, routing.Stem(q.name)+q.Layout().ID+"-moved", messages)...)
	}
	for _, d := range batch {
		m, properties := d.Message, parseProperties(d.Properties)
		_, copied := properties.Headers().Get("CC")
		if fits := m.Exchange == "" && m.RoutingKey == q.name && !copied; fits != byName {
			if err := send(); err != nil {
				return err
			}
			byName = fits
		}
		if d.Expiry.At != 0 {
			properties[wire.Expiration] = d.Expiry.Remaining(time.Now())
		}
		q.carrier().Show(&m, properties, v.mayClaim(ctx, properties[wire.UserID]))
		m.Properties = properties.Append(nil)
		run = append(run, m)
	}
	return send()
}

// Paused reports whether a publish should wait for a move, which it would get ahead of.
func (r *Route) Paused() bool {
	if r.Queue == nil || r.Generation != nil {
		return false
	}
	l := r.Queue.Layout()
	return l.Unsharding() && time.Since(r.made) < movePause && (l.Moving() || !r.Queue.isAttended())
}
