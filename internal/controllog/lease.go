package controllog

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// LifeQueue names the exclusive queue that exists while a writer may publish.
func LifeQueue(writer string) string { return routing.Prefix + "alive." + writer }

// lease is this sidecar's right to publish to shards. A layout change waits
// for every registered writer whose life queue exists, so a writer must stop
// before the broker can have dropped that queue.
type lease struct {
	start time.Time
	// until is measured from start, on the monotonic clock.
	until      atomic.Int64
	registered atomic.Bool
	// turn lets one registration run at a time.
	turn chan struct{}

	mu       sync.Mutex
	sessions int
	// writer is this session's name, and recorded the one last sent to the log.
	writer, recorded string
	// earlier lists the names that the log may still have for this process.
	earlier []string
}

func (s *lease) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writer = ""
	s.registered.Store(false)
}

func (s *lease) review(state *layout.State) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.registered.Store(s.writer != "" && slices.Contains(state.Writers, s.writer))
}

// showLife declares the life queue and renews the lease until ctx ends. Nobody
// else may make requests on the channel from then on.
func (l *Log) showLife(ctx context.Context, connection *rabbit.Connection, channel *amqp.Channel) error {
	s := &l.lease
	s.sessions++
	writer := fmt.Sprintf("%s.%d", l.options.Member, s.sessions)
	// The broker drops a connection after two heartbeats of silence at the
	// earliest, and it heard from us no sooner than we asked.
	heartbeat := l.options.Dialer.Heartbeat
	renew := func(roundTrip func() error) error {
		asked := time.Since(s.start)
		err := roundTrip()
		if err == nil {
			s.until.Store(int64(asked + heartbeat*7/4))
		}
		return err
	}
	var watch <-chan amqp.Delivery
	err := renew(func() (err error) {
		watch, err = holdLifeQueue(channel, LifeQueue(writer))
		return err
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.writer = writer
	s.mu.Unlock()
	l.tasks.Go(func() {
		ticker := time.NewTicker(heartbeat / 4)
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case _, exists := <-watch:
				if exists {
					continue
				}
			case <-ticker.C:
				if renew(func() error { return channel.Qos(readPrefetch, 0, false) }) == nil {
					continue
				}
			}
			// The end of the session ends the lease.
			connection.Abort()
			return
		}
	})
	return nil
}

// holdLifeQueue consumes from the queue, so that an expires policy spares it.
// The deliveries end if it is deleted all the same.
func holdLifeQueue(channel *amqp.Channel, name string) (<-chan amqp.Delivery, error) {
	if _, err := channel.QueueDeclare(name, false, false, true, false, amqp.Table{"x-queue-type": "classic"}); err != nil {
		return nil, err
	}
	return channel.Consume(name, "shardproxy-alive", true, false, false, false, nil)
}

// MayPublish reports whether every layout change will wait for this sidecar.
func (l *Log) MayPublish() bool {
	s := &l.lease
	return s.registered.Load() && int64(time.Since(s.start)) < s.until.Load()
}

// Writer is the name under which this sidecar last registered, or "".
func (l *Log) Writer() string {
	l.lease.mu.Lock()
	defer l.lease.mu.Unlock()
	return l.lease.recorded
}

// Register waits until MayPublish.
func (l *Log) Register(ctx context.Context) error {
	s := &l.lease
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for !l.MayPublish() {
		if err := l.Ready(ctx); err != nil {
			return err
		}
		record, needed := s.registration()
		if needed {
			if err := l.Append(ctx, record); err != nil {
				return err
			}
			s.confirm(record.Writer)
			continue
		}
		select {
		case <-time.After(minRetryDelay):
		case <-ctx.Done():
			return fmt.Errorf("the broker does not answer: %w", ctx.Err())
		}
	}
	return nil
}

func (s *lease) registration() (layout.Register, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writer == "" || s.registered.Load() {
		return layout.Register{}, false
	}
	if s.recorded != "" && s.recorded != s.writer {
		s.earlier = append(s.earlier, s.recorded)
	}
	s.recorded = s.writer
	return layout.Register{Writer: s.writer, Gone: slices.Clone(s.earlier)}, true
}

func (s *lease) confirm(writer string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.recorded == writer {
		s.earlier = nil
	}
}

// Resign tells the others not to wait for this sidecar. Call it when all that
// it published is confirmed.
func (l *Log) Resign(ctx context.Context) error {
	writer := l.Writer()
	if !slices.Contains(l.State().Writers, writer) {
		return nil
	}
	l.lease.end()
	return l.Append(ctx, layout.Gone{Writers: []string{writer}})
}
