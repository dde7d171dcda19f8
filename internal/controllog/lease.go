package controllog

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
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
	// registering lets one registration run at a time.
	registering *semaphore.Weighted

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
func (l *Log) showLife(ctx context.Context, connection *rabbit.Connection, channel *rabbit.Channel) error {
	s := &l.lease
	s.sessions++
	writer := layout.WriterName(l.options.Member, s.sessions, l.options.Dialer.Heartbeat)
	// The broker drops a connection after two heartbeats of silence at the earliest. An
	// answer proves that it heard from us after the request was sent, so the lease counts from then.
	heartbeat := l.options.Dialer.Heartbeat
	renew := func(roundTrip func() error) error {
		asked := time.Since(s.start)
		err := roundTrip()
		if err == nil {
			s.until.Store(int64(asked + heartbeat*7/4))
		}
		return err
	}
	// Aborting the connection ends the session, and with it the lease.
	if err := renew(func() error { return channel.Hold(LifeQueue(writer), l.notified, connection.Abort) }); err != nil {
		return err
	}
	s.mu.Lock()
	s.writer = writer
	s.mu.Unlock()
	l.tasks.Go(func() {
		wait.Repeat(ctx, nil, heartbeat/4, func() {
			if err := renew(func() error { return channel.SetPrefetch(readPrefetch) }); err != nil {
				connection.Abort()
			}
		})
	})
	return nil
}

func (l *Log) notified(body []byte) {
	if l.options.Notified != nil {
		l.options.Notified(body)
	}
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
	if err := s.registering.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.registering.Release(1)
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
		if !wait.Sleep(ctx, minRetryDelay) {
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
