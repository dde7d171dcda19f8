package dlq

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/rabbit"

	"github.com/shardproxy/shardproxy/internal/backend"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Replay sends the picked messages to the queue again, oldest first. Each stays
// parked until the broker has confirmed its copy.
func (l Lot) Replay(ctx context.Context, pick Pick) (Outcome, error) {
	return l.read(ctx, pick, func(r *reader) error {
		return r.removeEach(ctx, true, func(batch []*Entry, confirmed func(*Entry)) error {
			err := l.throughHash(ctx, batch, confirmed)
			if errors.Is(err, publish.ErrNoShards) {
				return l.throughBroker(ctx, r.store.Publisher, batch, confirmed)
			}
			return err
		})
	})
}

func (l Lot) throughHash(ctx context.Context, batch []*Entry, confirmed func(*Entry)) error {
	q := l.VHost.Queue(l.Queue)
	if q == nil {
		return publish.ErrNoShards
	}
	current, messages := q.Layout(), make([]backend.Delivery, len(batch))
	for i, e := range batch {
		m, properties := l.Restore(e)
		// The stream's other groups have had the message already.
		if _, reads := current.Groups[e.Group]; reads && current.Generation.Traits().Positions {
			properties.SetHeaders(properties.Headers().Append(origin.ReplayForHeader, wire.String(e.Group)))
			m.Properties = properties.Append(nil)
		}
		messages[i] = backend.Delivery{Message: m, Redelivered: true}
	}
	verdicts, err := q.Publishing.Republish(ctx, messages)
	for i, e := range batch {
		if verdicts[i] == nil {
			confirmed(e)
		}
	}
	return err
}

// throughBroker serves a queue that is the sharding plugin's, or an ordinary one.
func (l Lot) throughBroker(ctx context.Context, publisher *queuebackend.Publisher, batch []*Entry, confirmed func(*Entry)) error {
	// An exchange of our own reaches this queue alone, and keeps the routing key.
	private := routing.Stem(l.Queue) + "replay"
	q := l.VHost.Queue(l.Queue)
	plugin := q != nil && q.Layout().Generation.Traits().Plugin
	if !plugin {
		if err := l.bind(ctx, private); err != nil {
			return err
		}
		// The delete may fail: the exchange is harmless, and goes with the queue.
		defer func() { _ = l.VHost.Topology.DeleteExchanges(ctx, private) }()
	}
	for _, e := range batch {
		m, properties := l.Restore(e)
		exchange := private
		if _, copied := properties.Headers().Get("CC"); plugin {
			exchange = l.Queue
		} else if m.Exchange == "" && m.RoutingKey == l.Queue && !copied {
			exchange = ""
		}
		// The broker refuses another account's user_id.
		if properties[wire.UserID] != nil {
			l.carrier().Wrap(&m, &properties, true)
			m.Properties = properties.Append(nil)
		}
		if err := publisher.PublishAndWait(ctx, exchange, &m); err != nil {
			return err
		}
		confirmed(e)
	}
	return nil
}

func (l Lot) bind(ctx context.Context, exchange string) error {
	_, err := l.VHost.Topology.Inspect(ctx, l.Queue)
	if err == nil {
		err = l.VHost.Topology.DeclareFanout(ctx, rabbit.Fanout{Name: exchange, Queue: l.Queue})
	}
	if wire.HasCode(err, wire.NotFound) {
		return fmt.Errorf("the queue %q does not exist; have an app declare it first", l.Queue)
	}
	return err
}
