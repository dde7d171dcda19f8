package consume

import (
	"encoding/binary"
	"fmt"
	"reflect"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/status"
)

// What the readers hold, for counts, purges and reports.

// Name is that of the readers' group.
func (r *Readers) Name() string { return r.spec.name }

// IsIdle reports whether there is neither a consumer nor a reader.
func (r *Readers) IsIdle() (idle bool) {
	r.Do(func(pool *consumerpool.Group) { idle = pool.Idle() })
	return idle
}

// Holdings sums up what has been read of a generation or an inlet, and not settled.
type Holdings struct {
	Buffered, Unacked int
	// Active says that the broker delivers to one of the readers.
	Active bool
}

// Holdings also takes off the backlogs, which may be nil, what the readers have read of
// a stream. The broker counts from the saved position, which is behind a live reader's own.
func (r *Readers) Holdings(id string, backlogs []backend.Backlog) (sum Holdings) {
	r.eachShard(func(s *source, shard *consumerpool.Shard) {
		if s.shards.ID != id {
			return
		}
		held := shard.Holdings()
		sum.Buffered, sum.Unacked = sum.Buffered+held.Buffered+s.delayed(shard), sum.Unacked+held.Unacked
		sum.Active = sum.Active || held.Role == status.RoleActive || held.Role == status.RoleDraining
		if shard.Index < len(backlogs) && !s.set.Leaving {
			backlogs[shard.Index].Messages = s.unread(shard.Index, backlogs[shard.Index])
		}
	})
	return sum
}

func (s *source) unread(shard int, b backend.Backlog) int64 {
	if next := s.state[shard].next; s.shards.Streamed() && next > 0 {
		return min(b.Messages, max(0, int64(b.End)-int64(next)))
	}
	return b.Messages
}

// DiscardWaiting drops what waits here for a consumer, up to a stream's purged end, and counts it.
func (r *Readers) DiscardWaiting(purge *layout.Purge) (discarded int) {
	r.Do(func(pool *consumerpool.Group) {
		discarded = pool.Discard(func(m *consumerpool.Message) bool {
			s := sourceOf(m.Shard().Set)
			return !s.shards.Streamed() || s.wasPurged(purge, m.Shard().Index, m)
		})
	})
	return discarded
}

// DiscardPurged drops what a purge has removed since the layout was previous.
func (r *Readers) DiscardPurged(previous *layout.Layout) {
	purge := r.queue.Layout().Purge
	if purge == nil || reflect.DeepEqual(previous.Purge, purge) {
		return
	}
	through := purge.Through[r.queue.VHost.ID+"/"+r.spec.name]
	r.Do(func(pool *consumerpool.Group) {
		pool.Discard(func(m *consumerpool.Message) bool {
			if s := sourceOf(m.Shard().Set); s.shards.Streamed() {
				return s.wasPurged(purge, m.Shard().Index, m)
			}
			// A message that has failed may have been in an app's hands at the time of the purge.
			return r.spec.role != forForwarder && m.Sequence() <= through && m.Failures == 0
		})
	})
}

// AddToPeerReport says how far the readers have come.
func (r *Readers) AddToPeerReport(report *peers.Report) {
	r.Do(func(pool *consumerpool.Group) {
		report.Sequences[r.queue.Layout().ID+"/"+r.spec.name] = pool.Sequence()
	})
	r.eachShard(func(s *source, shard *consumerpool.Shard) {
		if next := s.state[shard.Index].next; s.shards.Streamed() && next > 0 {
			report.Next[s.shards.Names[shard.Index]+"/"+r.spec.name] = next
		}
	})
}

// Describe adds the readers' part to their group's report. It is given each polled backlog, or nil.
func (r *Readers) Describe(report *status.QueueReport, polled func(generation string, shard int) *backend.Backlog) {
	r.mu.Lock()
	defer r.mu.Unlock()
	report.Consumers, report.IdleConsumers = r.pool.Consumers()
	report.Handovers = r.pastHandovers
	if r.hotKeys != nil {
		report.HotKeys, report.KeyedMessages = r.hotKeys.Top()
	}
	for _, set := range r.pool.Sets() {
		s := sourceOf(set)
		report.Handovers += s.handovers()
		place := report.Place(s.shards.ID)
		if place == nil || set.Leaving {
			continue
		}
		for i, shard := range set.Shards[:min(len(set.Shards), len(place.Shards))] {
			shown := &place.Shards[i]
			describe(shown, shard, time.Now())
			shown.Buffered += s.delayed(shard)
			if b := polled(s.shards.ID, i); b != nil {
				shown.Backlog = s.unread(i, *b)
			}
			if reason := s.state[i].blocked; reason != "" {
				report.Blockers = append(report.Blockers, fmt.Sprintf("%s: %s", shown.Name, reason))
			}
		}
	}
}

func describe(report *status.ShardReport, shard *consumerpool.Shard, now time.Time) {
	holdings := shard.Holdings()
	if holdings.Role != status.RoleGated {
		report.Role = holdings.Role
	}
	report.Delivered, report.Settled = shard.Delivered, shard.Settled
	report.Buffered, report.Unacked = holdings.Buffered, holdings.Unacked
	report.Lent, report.Loans, report.BlockedAt = shard.Lent, holdings.Loans, holdings.HeldBy
	if !holdings.HeldSince.IsZero() {
		report.BlockedSeconds = now.Sub(holdings.HeldSince).Seconds()
	}
	if holdings.Oldest == nil {
		return
	}
	since := holdings.Oldest.Arrived()
	if created := holdings.Oldest.Parsed()[wire.CreationTime]; created != nil {
		// Apps that write milliseconds there would seem to come from the future.
		if seconds := binary.BigEndian.Uint64(created); seconds > 0 && seconds < uint64(since.Unix()) {
			since = time.Unix(int64(seconds), 0)
		}
	}
	report.OldestSeconds = now.Sub(since).Seconds()
}
