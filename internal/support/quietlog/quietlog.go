// Package quietlog keeps a fault that repeats from flooding the log, and a
// sidecar that has stopped from writing to it.
package quietlog

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// burst records of one topic pass in each window.
	burst  = 5
	window = time.Minute
	// maxTopics bounds the table. Topics past it share one allowance.
	maxTopics = 1024
)

// topic is what makes two records the same.
type topic struct {
	level                 slog.Level
	message, vhost, queue string
}

func (t *topic) note(attr slog.Attr) bool {
	switch attr.Key {
	case "vhost":
		t.vhost = attr.Value.String()
	case "queue":
		t.queue = attr.Value.String()
	}
	return true
}

// tally counts a topic's records in one window. The last one that was held
// back is kept, with the handler that it was meant for.
type tally struct {
	seen   int
	last   slog.Record
	next   slog.Handler
	window *time.Timer
}

func (c *tally) report() {
	if c.seen > burst {
		c.last.AddAttrs(slog.Int("held_back", c.seen-burst))
		_ = c.next.Handle(context.Background(), c.last) // As slog.Logger does: there is nowhere to report it.
	}
}

type table struct {
	// writing is shared by those who pass a record on, so that close waits for them.
	writing sync.RWMutex
	closed  bool

	mu      sync.Mutex
	tallies map[topic]*tally
}

// admit reports whether the record may pass now.
func (t *table) admit(about topic, record slog.Record, next slog.Handler) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tallies[about] == nil && len(t.tallies) >= maxTopics {
		about = topic{}
	}
	count := t.tallies[about]
	if count == nil {
		count = &tally{window: time.AfterFunc(window, func() { t.closeWindow(about) })}
		t.tallies[about] = count
	}
	count.seen++
	if count.seen <= burst {
		return true
	}
	count.last, count.next = record.Clone(), next
	return false
}

func (t *table) closeWindow(about topic) {
	t.writing.RLock()
	defer t.writing.RUnlock()
	if t.closed {
		return
	}
	t.mu.Lock()
	count := t.tallies[about]
	delete(t.tallies, about)
	t.mu.Unlock()
	count.report()
}

func (t *table) close() {
	t.writing.Lock()
	defer t.writing.Unlock()
	t.closed = true
	for _, count := range t.tallies {
		count.window.Stop()
		count.report()
	}
	clear(t.tallies)
}

type handler struct {
	next  slog.Handler
	table *table
	// bound holds the vhost and queue given to Logger.With.
	bound topic
}

// New returns a logger that passes on the first five records in a minute that
// share a level, a message and their "vhost" and "queue" attributes. When the
// minute ends it passes on the last of the rest, with their number as
// "held_back". Debug records always pass, since whoever asks for them wants
// them all.
//
// silence ends every minute now, and once it returns nothing more reaches next.
// Libraries' timers outlive their shutdown, and a test's log panics when it is
// written to after the test.
func New(next *slog.Logger) (logger *slog.Logger, silence func()) {
	t := &table{tallies: map[topic]*tally{}}
	return slog.New(&handler{next: next.Handler(), table: t}), t.close
}

func (h *handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.next.Enabled(ctx, level)
}

func (h *handler) Handle(ctx context.Context, record slog.Record) error {
	about := h.bound
	about.level, about.message = record.Level, record.Message
	record.Attrs(about.note)
	h.table.writing.RLock()
	defer h.table.writing.RUnlock()
	if h.table.closed || record.Level >= slog.LevelInfo && !h.table.admit(about, record, h.next) {
		return nil
	}
	return h.next.Handle(ctx, record)
}

func (h *handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	bound := h.bound
	for _, attr := range attrs {
		bound.note(attr)
	}
	return &handler{next: h.next.WithAttrs(attrs), table: h.table, bound: bound}
}

func (h *handler) WithGroup(name string) slog.Handler {
	return &handler{next: h.next.WithGroup(name), table: h.table, bound: h.bound}
}
