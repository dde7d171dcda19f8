package dlq

import (
	"context"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// moveWindow is how many messages a killed command can hand back, or leave in both places.
	moveWindow = 32
	moveTag    = "shardproxy-move"
	// rivalPatience lets the broker notice that the last command has ended.
	rivalPatience = 5 * time.Second
	rivalPoll     = 100 * time.Millisecond
	// moveTimeout bounds the wait for a message that the broker has counted, and for a confirm.
	moveTimeout = 30 * time.Second
)

// mover empties the quorum queue in which earlier releases park. Each message
// that goes back there counts toward a policy's delivery limit, so the mover
// stores all that it is sent, also after an interrupt.
type mover struct {
	store    parking.Lot
	channel  *amqpconn.Channel
	arrivals chan backend.Delivery
}

func (l Lot) emptyQuorumQueue(ctx context.Context, store parking.Lot) error {
	name := layout.ParkingQueue(l.Queue)
	waiting, err := l.count(ctx, name)
	if err != nil || waiting == 0 {
		return err
	}
	if err := store.Probe(ctx); err != nil {
		return err
	}
	conn, err := amqpconn.Dial(ctx, l.Dialer, amqpconn.Options{VHost: l.VHost.Name, Role: "parked messages"})
	if err != nil {
		return err
	}
	defer conn.Close()
	m := &mover{store: store, arrivals: make(chan backend.Delivery, moveWindow)}
	m.channel, err = conn.Open(amqpconn.Handler{Deliver: func(tag uint64, _ bool, message wire.Message) {
		m.arrivals <- backend.Delivery{Message: message, ID: tag}
	}})
	if err != nil {
		return err
	}
	m.channel.Cast(&wire.BasicQos{PrefetchCount: moveWindow})
	m.channel.Cast(&wire.BasicConsume{Queue: name, Tag: moveTag})
	if err := m.move(ctx, waiting); err != nil {
		return fmt.Errorf("moving the messages of %q: %w", name, err)
	}
	return m.channel.Close()
}

// count waits for the queue to have no other reader.
func (l Lot) count(ctx context.Context, name string) (int, error) {
	var shown rabbit.Queue
	err := wait.Retry(ctx, wait.Backoff{First: rivalPoll}, rivalPatience, func() (again bool, err error) {
		shown, err = l.VHost.Topology.Count(ctx, name)
		if err == nil && shown.Consumers > 0 {
			return true, fmt.Errorf("something else is reading %q; try again when it has ended", name)
		}
		return false, err
	})
	return shown.Messages, err
}

func (m *mover) move(ctx context.Context, waiting int) error {
	for waiting > 0 {
		var batch []backend.Delivery
		select {
		case first := <-m.arrivals:
			batch = m.gather(first)
		case <-ctx.Done():
		case <-m.channel.Done():
			return m.channel.Err()
		case <-time.After(moveTimeout):
			return fmt.Errorf("%d did not arrive; something else may be reading them", waiting)
		}
		waiting -= len(batch)
		if waiting <= 0 || ctx.Err() != nil {
			// Without a consumer, the last ack brings no more messages.
			if err := m.channel.Call(&wire.BasicCancel{Tag: moveTag}, wire.BasicCancelOKID); err != nil {
				return err
			}
			batch, waiting = m.gather(batch...), 0
		}
		if err := m.keep(context.WithoutCancel(ctx), batch); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (m *mover) gather(batch ...backend.Delivery) []backend.Delivery {
	for len(m.arrivals) > 0 {
		batch = append(batch, <-m.arrivals)
	}
	return batch
}

func (m *mover) keep(ctx context.Context, batch []backend.Delivery) error {
	if len(batch) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, moveTimeout)
	defer cancel()
	byOwner := map[string][]wire.Message{}
	for _, d := range batch {
		owner, message := unparkFromQuorum(m.store.Queue, d.Message)
		byOwner[owner] = append(byOwner[owner], message)
	}
	for owner, messages := range byOwner {
		store := m.store
		store.Queue = owner
		if err := store.Adopt(ctx, messages); err != nil {
			return err
		}
	}
	m.channel.Settle([]wire.Settle{{Method: wire.BasicAckID, Tag: batch[len(batch)-1].ID, Multiple: true}})
	return nil
}

// unparkFromQuorum drops the quorum queue's own counts, and finds whose message
// it is: long names that start alike share that queue.
func unparkFromQuorum(queue string, m wire.Message) (owner string, _ wire.Message) {
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties) // The broker has checked them.
	origin.DropCounts(&properties)
	m.Properties = properties.Append(nil)
	owner, _ = latestDeath(properties.Headers())["queue"].(string)
	if layout.ParkingQueue(owner) != layout.ParkingQueue(queue) {
		owner = queue
	}
	return owner, m
}
