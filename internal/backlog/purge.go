package backlog

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	forwarderPatience = 2 * time.Second
	forwarderPoll     = 10 * time.Millisecond
)

// Purge removes the messages that no app holds, and counts them.
func (q *Queue) Purge(ctx context.Context) (int, error) {
	count, err := q.purge(ctx)
	if err == nil && len(q.Sides()) > 0 {
		// What a reader had in hand may have reached a side queue after that was purged.
		_, err = q.purge(ctx)
	}
	return count, err
}

// Peers learn from the log what to drop from their buffers. The record names
// the last message that each had read before the purge ended, so a peer that
// hears of it late still drops nothing that was published afterwards.
func (q *Queue) purge(ctx context.Context) (int, error) {
	l := q.Layout()
	count, err := q.Count(ctx)
	if err != nil {
		return 0, err
	}
	record := &layout.Purge{Through: map[string]uint64{}, Offsets: map[string][]uint64{}}
	for _, s := range q.places(l, func(string) bool { return true }) {
		positions := []string{l.Position(&s, q.DefaultGroupName())}
		for group := range l.Groups {
			positions = append(positions, l.Position(&s, group))
		}
		purged, err := q.VHost.Backend(s.Backend).Purge(ctx, s, positions)
		if err != nil {
			return 0, err
		}
		if purged.Ends != nil {
			record.Offsets[s.ID], record.Written = purged.Ends, max(record.Written, purged.Written)
		}
		if isInlet(&s) {
			q.awaitForwarders(ctx, record)
		}
	}
	// Counting again lets what was on its way to our readers arrive.
	if _, err := q.countSteadily(ctx, maxSamples, func() []peerShare { return nil }); err != nil {
		return 0, err
	}
	for _, readers := range append(q.Consumers.Readers(), q.Forwarder.Readers) {
		readers.DiscardWaiting(record)
	}
	for _, peer := range q.askPeers(ctx, true) {
		for _, report := range peer.groups {
			record.Through[peer.Member+"/"+report.Group] = peer.Sequences[l.ID+"/"+report.Group]
		}
	}
	if len(record.Through)+len(record.Offsets) == 0 || q.VHost.Log.Blocked() {
		return count.Messages, nil
	}
	return count.Messages, q.VHost.Log.Append(ctx, layout.Purged{Ref: layout.Ref{Queue: q.Name, Generation: l.ID}, Purge: record})
}

// awaitForwarders drops what this member has read from the inlet. It lets the batch that
// is on its way, and all that peers have read, land in the shards before those are purged.
func (q *Queue) awaitForwarders(ctx context.Context, purge *layout.Purge) {
	ctx, cancel := context.WithTimeout(ctx, inlet.RoomPatience+forwarderPatience)
	defer cancel()
	l, goals := q.Layout(), map[string]uint64{}
	for busy := true; busy; busy = busy && wait.Sleep(ctx, forwarderPoll) {
		busy = q.Forwarder.DiscardWaiting(purge) > 0 || q.Forwarder.Holds() > 0
		if !q.VHost.Peers.Share(l).Forwards {
			continue
		}
		for _, peer := range q.askPeers(ctx, true) {
			forwarded, held := peer.groups[0].InletForwarded, uint64(peer.Forwarding[l.ID])
			if _, known := goals[peer.Member]; !known {
				goals[peer.Member] = forwarded + held
			}
			busy = busy || held > 0 && forwarded < goals[peer.Member]
		}
	}
}
