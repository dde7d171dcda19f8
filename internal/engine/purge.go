package engine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// A purge waits this often, and this long, for the inlet's forwarder.
const (
	maxForwarderWaits = 200
	forwarderWait     = 10 * time.Millisecond
)

// Purge removes the messages that no app holds, and counts them.
//
// Peers learn from the log what to drop from their buffers. The record names
// the last message that each had read before the purge ended, so a peer that
// hears of it late still drops nothing that was published afterwards.
func (q *Queue) Purge(ctx context.Context) (int, error) {
	l := q.Layout()
	purged, err := q.Messages(ctx)
	if err != nil {
		return 0, err
	}
	record := &layout.Purge{Through: map[string]uint64{}, Offsets: map[string][]uint64{}}
	for _, g := range stores(l) {
		if isStreamed(l, g) {
			err = q.skipToEnd(ctx, l, g, record)
		} else if _, err = q.vhost.topology.Purge(ctx, g.ShardNames()); errors.Is(err, backend.ErrGone) && g.Backend == routing.Plain {
			err = nil
		}
		if err != nil {
			return 0, err
		}
		for _, front := range frontsOf(l, g) {
			if _, err := q.vhost.topology.Purge(ctx, []string{front}); err != nil && !errors.Is(err, backend.ErrGone) {
				return 0, err
			}
		}
		if g.Backend == routing.Plain {
			q.purgeForwarder(ctx, record)
			q.awaitPeerForwarders(ctx)
		}
	}
	// Counting again lets what was on its way to our readers arrive.
	if _, err := q.MessagesHere(ctx); err != nil {
		return 0, err
	}
	q.change(func() {
		for _, r := range q.readings {
			r.discardAll(record)
		}
	})
	q.eachPeerReport(q.peerReports(ctx, true), func(peer *peerReport, report *status.QueueReport) {
		reader := readerName(peer.Member, report.Group)
		record.Through[reader] = peer.Sequences[l.ID+"/"+report.Group]
	})
	if len(record.Through)+len(record.Offsets) == 0 || q.vhost.log.Blocked() {
		return purged, nil
	}
	return purged, q.vhost.log.Append(ctx, layout.Purged{Ref: layout.Ref{Queue: q.name, Generation: l.ID}, Purge: record})
}

// purgeForwarder drops what was read from the inlets, and lets the batch that is
// on its way land in the shards before they are purged.
func (q *Queue) purgeForwarder(ctx context.Context, purge *layout.Purge) {
	for range maxForwarderWaits {
		busy := false
		q.change(func() {
			for _, r := range q.readings {
				if f := r.forwarder; f != nil {
					busy = r.discardAll(purge) > 0 || f.working || len(f.offered) > 0
				}
			}
		})
		if !busy || !wait.Sleep(ctx, forwarderWait) {
			return
		}
	}
}

// awaitPeerForwarders lets what peers have read from the inlets land in the shards.
func (q *Queue) awaitPeerForwarders(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, roomPatience+maxForwarderWaits*forwarderWait)
	defer cancel()
	id, goals, forwarded := q.Layout().ID, map[string]uint64{}, map[string]uint64{}
	for busy := q.isForwardedElsewhere(); busy && wait.Sleep(ctx, forwarderWait); {
		busy = false
		q.eachPeerReport(q.peerReports(ctx, true), func(peer *peerReport, report *status.QueueReport) {
			// Only a member's first report of the queue carries its counters.
			if _, known := goals[peer.Member]; !known {
				goals[peer.Member] = report.InletForwarded + uint64(peer.Forwarding[id])
			}
			forwarded[peer.Member] = max(forwarded[peer.Member], report.InletForwarded)
			busy = busy || peer.Forwarding[id] > 0 && forwarded[peer.Member] < goals[peer.Member]
		})
	}
}

// discardAll drops what waits here for a consumer, up to a stream's purged end.
func (r *reading) discardAll(purge *layout.Purge) int {
	return r.group.Discard(func(m *consumerpool.Message) bool {
		f := feedOf(m.Shard())
		return !f.streamed || f.wasPurged(purge, m.Shard().Index, m)
	})
}

func readerName(member, group string) string { return member + "/" + group }

// skipToEnd moves every group past a stream's messages, and records its ends.
func (q *Queue) skipToEnd(ctx context.Context, l *layout.Layout, g *routing.Generation, purge *layout.Purge) error {
	group := q.defaultGroup().name
	notes := controllog.Notes{Log: q.vhost.log, Generation: g.ID}
	for _, group := range slices.AppendSeq([]string{group}, maps.Keys(l.Groups)) {
		if err := q.vhost.streams.Seek(ctx, *g, Position(l, g, group), routing.Start{Kind: routing.StartNext}, notes); err != nil {
			return err
		}
	}
	backlogs, err := q.poll(ctx, l, g, group, everyShard(g))
	ends := make([]uint64, len(backlogs))
	for shard, b := range backlogs {
		ends[shard] = b.position.End
		purge.Written = max(purge.Written, b.position.LastTime.UnixMilli())
	}
	purge.Offsets[g.ID] = ends
	return err
}

// wasPurged reports whether the last purge removed a stream's message. A reader that
// was live during the purge has not seen the saved position move.
func (f *feed) wasPurged(purge *layout.Purge, shard int, m *consumerpool.Message) bool {
	return !f.reading.spec.private && wasPurged(purge, f.generation.ID, shard, &m.Delivery)
}

func wasPurged(purge *layout.Purge, generation string, shard int, d *backend.Delivery) bool {
	if purge == nil || d.Written > purge.Written {
		return false
	}
	ends := purge.Offsets[generation]
	return shard < len(ends) && d.ID < ends[shard]
}

func (q *Queue) discardPurged(purge *layout.Purge) {
	if purge == nil {
		return
	}
	for _, r := range q.readings {
		through := purge.Through[readerName(q.vhost.engine.member, r.spec.name)]
		r.group.Discard(func(m *consumerpool.Message) bool {
			if f := feedOf(m.Shard()); f.streamed {
				return f.wasPurged(purge, m.Shard().Index, m)
			}
			// One that has been delivered may have been in an app's hands at the time.
			return r.forwarder == nil && m.Sequence() <= through && m.Failures == 0
		})
	}
}
