// Package quietlog keeps a fault that repeats from flooding the log.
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
	seen int
	last slog.Record
	next slog.Handler
}

type table struct {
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
		count = &tally{}
		t.tallies[about] = count
		time.AfterFunc(window, func() { t.closeWindow(about) })
	}
	if count.seen++; count.seen <= burst {
		return true
	}
	count.last, count.next = record.Clone(), next
	return false
}

func (t *table) closeWindow(about topic) {
	t.mu.Lock()
	count := t.tallies[about]
	delete(t.tallies, about)
	t.mu.Unlock()
	if count.seen > burst {
		count.last.AddAttrs(slog.Int("held_back", count.seen-burst))
		_ = count.next.Handle(context.Background(), count.last) // As slog.Logger does: there is nowhere to report it.
	}
}

type handler struct {
	next  slog.Handler
	table *table
	// bound holds the vhost and queue given to Logger.With.
	bound topic
}

// Handler passes on the first five records in a minute that share a level, a
// message and their "vhost" and "queue" attributes. When the minute ends it
// passes on the last of the rest, with their number as "held_back". Debug
// records always pass, since whoever asks for them wants them all.
func Handler(next slog.Handler) slog.Handler {
	return &handler{next: next, table: &table{tallies: map[topic]*tally{}}}
}

func (h *handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.next.Enabled(ctx, level)
}

func (h *handler) Handle(ctx context.Context, record slog.Record) error {
	about := h.bound
	about.level, about.message = record.Level, record.Message
	record.Attrs(about.note)
	if record.Level >= slog.LevelInfo && !h.table.admit(about, record, h.next) {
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
