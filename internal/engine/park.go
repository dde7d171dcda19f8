package engine

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/wire"
)

func (q *Queue) park(m *wire.Message) error {
	v, name := q.vhost, layout.ParkingQueue(q.name)
	ctx, cancel := context.WithTimeout(q.ctx, callTimeout)
	defer cancel()
	// A quorum queue keeps even a transient message over a restart. The exchange
	// in front of it keeps the routing key. With one reader at a time, what is
	// looked at and handed back keeps its order.
	arguments := unlimitedQuorum()
	arguments["x-single-active-consumer"] = true
	err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
		if _, err := channel.QueueDeclare(name, true, false, false, false, arguments); err != nil {
			return err
		}
		if err := channel.ExchangeDeclare(name, amqp.ExchangeFanout, true, false, false, false, nil); err != nil {
			return err
		}
		return channel.QueueBind(name, "", name, false, nil)
	})
	if err == nil {
		err = v.publisher.PublishAndWait(q.ctx, name, m)
	}
	if err != nil {
		return err
	}
	q.counters.parked.Add(1)
	return nil
}
