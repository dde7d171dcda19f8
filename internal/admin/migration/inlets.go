package migration

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/rabbit"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func (m *Migrator) onChannel(ctx context.Context, work func(*rabbit.Channel) error) error {
	return within(ctx, stepTimeout, func(ctx context.Context) error { return m.VHost.Topology.Do(ctx, work) })
}

// restoreQueue gives an exchange layout a real queue of its name, in place of the internal inlet.
func (m *Migrator) restoreQueue(ctx context.Context, screen *screen) error {
	l := m.Queue.Layout()
	declared := l.Declared
	if declared == nil {
		declared = &layout.Declaration{Durable: true, Arguments: l.Arguments}
	}
	declare := func(durable bool) error {
		return m.onChannel(ctx, func(channel *rabbit.Channel) error {
			queue, err := channel.DeclareQueue(l.Name, durable, declared.Arguments)
			if err == nil && queue.Name != l.Name {
				return errors.New("a policy of the sharding plugin has taken the name; clear it")
			}
			return err
		})
	}
	err := declare(declared.Durable)
	if wire.HasCode(err, wire.InternalError) && !declared.Durable {
		// That is how a broker that denies transient queues says so, as RabbitMQ 4.3 does.
		err = declare(true)
	}
	if err != nil {
		return fmt.Errorf("declaring queue %q: %w", l.Name, err)
	}
	return m.swap(ctx, layout.Swap{From: l.Inlets, To: l.Name}, screen)
}

// swap moves all bindings of some inlets to another, and waits until they are empty.
func (m *Migrator) swap(ctx context.Context, swap layout.Swap, screen *screen) error {
	err := within(ctx, stepTimeout, func(ctx context.Context) (err error) {
		swap.Bindings, err = inlet.Bindings(ctx, m.Management, m.VHost.Name, swap.From)
		if err != nil {
			return err
		}
		return inlet.BeginSwap(ctx, m.Queue.Queue, swap)
	})
	if err != nil {
		return err
	}
	return m.awaitSwap(ctx, screen)
}

func (m *Migrator) awaitSwap(ctx context.Context, screen *screen) error {
	var meter meter
	return m.await(ctx, func(l *layout.Layout) bool { return l.Swap == nil }, func(l *layout.Layout) {
		screen.show(meter.observe(m.sampleInlets(ctx, l.Swap), time.Now()))
	})
}

func (m *Migrator) sampleInlets(ctx context.Context, swap *layout.Swap) sample {
	ctx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	var s sample
	for _, inlet := range swap.From {
		left, err := m.VHost.Topology.Count(ctx, inlet)
		switch {
		case err != nil:
			s.blockers = append(s.blockers, fmt.Sprintf("queue %q: %v", inlet, err))
		case left.Messages > 0:
			s.blockers = append(s.blockers, fmt.Sprintf("a sidecar must forward %d messages from %q", left.Messages, inlet))
		case left.Consumers > 0:
			s.blockers = append(s.blockers, fmt.Sprintf("queue %q still has %d consumers; any that bypass the sidecars must leave", inlet, left.Consumers))
		}
		s.add(inlet, err == nil && left.Messages == 0, int64(left.Messages))
	}
	if m.VHost.Log.Blocked() {
		s.blockers = append(s.blockers, alarmBlocker)
	}
	return s
}
