package consume

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

// The host's side of side queues. These methods implement consumerpool.Siding.

const maxKeyText = 256

func (h *host) Identify(m *consumerpool.Message) string {
	return read.Identity(sourceOf(m.Shard().Set).shards, &m.Delivery)
}

func (h *host) MakeSide(s *consumerpool.Subscription, sample *consumerpool.Message, request consumerpool.SideRequest) {
	q, source := h.queue, sourceOf(s.Shard().Set)
	key := source.state[request.Shard].sink.key
	action, text := reconcile.SetAside(q.Layout(), source.shards, key, h.spec.name, request), key.Of(&sample.Message, sample.Parsed())
	action.Side.KeyText = text[:min(len(text), maxKeyText)]
	q.VHost.Tasks.Go(func() {
		err := h.runScript(reconcile.Script{action})
		if err == nil {
			q.Say(slog.LevelInfo, "a key is set aside, so that the others of its shard can go on", "shard", source.shards.Names[request.Shard])
		}
		q.VHost.Warn("set a key of "+strconv.Quote(q.Name)+" aside", err)
		(*Readers)(h).Do(func(*consumerpool.Group) { s.SideMade(request.Key, err == nil, time.Now()) })
	})
}

func (h *host) OpenSide(side string) { h.queue.VHost.Tell(layout.SideOpen.Of(side)) }

func (h *host) CutSide(id string) {
	if side := h.queue.Side(id); side != nil {
		// After a failure, any member does it.
		h.queue.VHost.Tasks.Go(func() { _ = h.runScript(reconcile.CutSide(side)) })
	}
}

func (h *host) runScript(script reconcile.Script) error {
	ctx, cancel := context.WithTimeout(h.queue.Ctx, sharded.CallTimeout)
	defer cancel()
	return h.queue.Run(ctx, script)
}

func (h *host) Copy(s *consumerpool.Subscription, side string, batch []*consumerpool.Message) {
	q, key, streamed := h.queue, batch[0].Key, sourceOf(s.Shard().Set).shards.Streamed()
	deliveries := make([]backend.Delivery, len(batch))
	for i, m := range batch {
		deliveries[i] = m.Delivery
	}
	q.VHost.Tasks.Go(func() {
		confirmed, sent, err := copyToSide(q, q.Side(side), deliveries, streamed)
		if !errors.Is(err, backend.ErrGone) && !errors.Is(err, controllog.ErrBlocked) {
			q.VHost.Warn("copy messages of "+strconv.Quote(q.Name)+" to a side queue", err)
		}
		(*Readers)(h).Do(func(*consumerpool.Group) { s.Copied(key, confirmed, sent-confirmed, time.Now()) })
	})
}

func copyToSide(q *sharded.Queue, side *layout.Side, batch []backend.Delivery, streamed bool) (confirmed, sent int, err error) {
	switch {
	case side == nil:
		return 0, 0, backend.ErrGone
	case q.VHost.Queues.Blocked():
		return 0, 0, controllog.ErrBlocked
	}
	copies, now := make([]wire.Message, len(batch)), time.Now()
	for i, d := range batch {
		properties := d.Parsed()
		if streamed {
			properties.SetHeaders(properties.Headers().With(read.OffsetHeader, wire.Long(int64(d.ID))))
		}
		copies[i] = read.Pack(q, d, properties, now)
	}
	// An alarm can hold the batch for long. Giving up would only send it twice.
	return q.VHost.Queues.Publisher.PublishInOrder(q.Ctx, side.Generation.ShardName(0), copies)
}
