package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

var errNoWayIn = errors.New("the sidecar's account needs write permission on the queue's own name")

// realQueueCanReject is false where no sidecar would reject a letter in the real queue. It is
// also false under a length limit, where the letter could push out a live message.
func (q *Queue) realQueueCanReject() bool {
	l := q.Layout()
	return l.HasRealQueue() && !l.Generation.Traits().External && l.QueueType() != routing.StreamQueue && !q.Settings().LimitsLength()
}

func (q *Queue) sendToReject(ctx context.Context, letters []Letter) []error {
	if len(letters) == 0 || !q.realQueueCanReject() {
		return slices.Repeat([]error{errNoWayIn}, len(letters))
	}
	messages := make([]wire.Message, len(letters))
	for i := range letters {
		m, properties := q.died(&letters[i])
		q.Carrier().Defer(&m, properties)
		m.Properties = properties.Append(nil)
		messages[i] = m
	}
	return q.sendToRealQueue(ctx, q.RejectExchange, messages)
}

// sendToRealQueue publishes through a fanout exchange of ours, which keeps the routing keys.
func (q *Queue) sendToRealQueue(ctx context.Context, exchange string, messages []wire.Message) []error {
	err := q.VHost.Topology.DeclareFanout(ctx, rabbit.Fanout{Name: exchange, Queue: q.Name})
	if wire.HasCode(err, wire.AccessRefused) {
		err = fmt.Errorf("%w: %w", errNoWayIn, err)
	}
	if err != nil {
		return slices.Repeat([]error{err}, len(messages))
	}
	return q.VHost.Queues.Publisher.PublishAll(ctx, exchange, messages)
}

// MoveToRealQueue keeps each message's routing key, properties and time of expiry.
// Only those that came by the default exchange can keep their exchange.
func (q *Queue) MoveToRealQueue(ctx context.Context, batch []backend.Delivery) error {
	byName := func(m *wire.Message) bool {
		_, copied := m.Parsed().Headers().Get("CC")
		return m.Exchange == "" && m.RoutingKey == q.Name && !copied
	}
	for len(batch) > 0 {
		var run []wire.Message
		named := byName(&batch[0].Message)
		for ; len(batch) > 0 && byName(&batch[0].Message) == named; batch = batch[1:] {
			run = append(run, q.moved(ctx, &batch[0]))
		}
		var verdicts []error
		if named {
			verdicts = q.VHost.Queues.Publisher.PublishAll(ctx, "", run)
		} else {
			verdicts = q.sendToRealQueue(ctx, routing.Stem(q.Name)+q.Layout().ID+"-moved", run)
		}
		if err := cmp.Or(verdicts...); err != nil {
			return err
		}
	}
	return nil
}

func (q *Queue) moved(ctx context.Context, d *backend.Delivery) wire.Message {
	m, properties := d.Message, d.Parsed()
	if d.Expiry.At != 0 {
		properties[wire.Expiration] = d.Expiry.Remaining(time.Now())
	}
	q.Carrier().Show(&m, properties, q.settings.MayClaim(ctx, properties[wire.UserID]))
	m.Properties = properties.Append(nil)
	return m
}
