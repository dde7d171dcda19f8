package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/routing"
)

// Headers that say why a message was parked, for whoever finds it.
const (
	HeaderKey        = routing.HeaderPrefix + "key"
	HeaderShard      = routing.HeaderPrefix + "shard"
	HeaderGroup      = routing.HeaderPrefix + "group"
	HeaderDeliveries = routing.HeaderPrefix + "deliveries"
	// HeaderUndecodable marks a stream record that is no message, and says why.
	HeaderUndecodable = routing.HeaderPrefix + "undecodable"
	// HeaderOnRequest marks a message that an operator has parked.
	HeaderOnRequest = routing.HeaderPrefix + "on-request"
)

func (q *Queue) park(d *Letter) error {
	if err := q.store(*d); err != nil {
		return err
	}
	cause := map[consumerpool.Fate]string{
		consumerpool.FateOutOfTries: "it failed too often",
		consumerpool.FateCycling:    "it seems to be in a cycle of expiries",
	}[d.Fate]
	if d.Undecodable != nil {
		cause = "it cannot be decoded: " + d.Undecodable.Error()
	}
	q.Say(slog.LevelWarn, "parked a message; see `shardproxy dlq list`", "cause", cmp.Or(cause,
		"its dead-letter exchange is unknown, takes no message now, or is closed to the sidecar's account, and the real queue cannot stand in"))
	return nil
}

// parkOnRequest stores the letters in one write, so that none gets ahead of one that has failed.
func (q *Queue) parkOnRequest(letters []Letter) error {
	if err := q.store(letters...); err != nil {
		return err
	}
	q.Say(slog.LevelInfo, "parked messages at an operator's request", "messages", len(letters))
	return nil
}

func (q *Queue) store(letters ...Letter) error {
	messages := make([]*wire.Message, len(letters))
	for i := range letters {
		messages[i] = q.labelled(&letters[i])
	}
	lot := parking.Lot{Queue: q.Name, Log: q.VHost.Log, Topology: q.VHost.Topology, Publisher: q.VHost.Queues.Publisher}
	if err := lot.Park(q.Ctx, messages...); err != nil {
		return err
	}
	q.Counters.Parked.Add(uint64(len(letters)))
	return nil
}

// labelled returns a letter's message as it is parked.
func (q *Queue) labelled(d *Letter) *wire.Message {
	m, properties := d.Message, d.Parsed()
	var notes wire.Table
	if d.Undecodable != nil {
		*properties = wire.Properties{wire.DeliveryMode: {wire.Persistent}}
		notes = notes.Append(HeaderUndecodable, wire.String(fmt.Sprintf("offset %d: %v", d.ID, d.Undecodable)))
	}
	if d.Fate == consumerpool.FateParked {
		notes = notes.Append(HeaderOnRequest, wire.Bool(true))
	}
	key := d.Key.Of(&m, properties)
	notes = notes.Append(HeaderKey, wire.String(key[:min(len(key), layout.MaxKeyBytes)])).
		Append(HeaderShard, wire.String(d.Shard)).
		Append(HeaderGroup, wire.String(d.Group)).
		Append(HeaderDeliveries, wire.Long(int64(d.Failures)))
	origin.DropCounts(properties)
	q.Carrier().DeadLetter(&m, properties, d.reason(), time.Now())
	properties.SetHeaders(append(properties.Headers(), notes...))
	m.Properties = properties.Append(nil)
	return &m
}

// endCycle drops a message that dead-lettering has brought back with no rejection on
// the way, as the broker would. One that somebody moved looks the same, so dead-lettering
// must be known to explain both its way out of this queue and its way back.
func (q *Queue) endCycle(ctx context.Context, d *Letter, own *layout.DeadLetters) error {
	properties := d.Parsed()
	deaths := origin.Deaths(properties)
	last, from, leftAsDeadLetter := deaths[0], own, true
	if here := slices.IndexFunc(deaths, func(death origin.Death) bool { return death.Queue == q.Name }); here > 0 {
		next := deaths[here-1]
		from, leftAsDeadLetter = q.settings.DeadLettersOf(ctx, last.Queue), own.Leads(deaths[here].RoutingKey, next.Exchange, next.RoutingKey)
	}
	cameRound := leftAsDeadLetter && from.Leads(last.RoutingKey, d.Exchange, d.RoutingKey)
	switch {
	case own == nil, leftAsDeadLetter && from == nil, cameRound && q.Carrier().Cycle(properties) == origin.DeliveryLimit:
		return q.park(d)
	case cameRound:
		q.Say(slog.LevelWarn, "dropped a message in a cycle of dead letters with no rejection in it, as the broker does")
		return nil
	}
	_, err := q.Republish(ctx, []backend.Delivery{d.Delivery})
	if errors.Is(err, publish.ErrNoShards) {
		return q.park(d)
	}
	return err
}
