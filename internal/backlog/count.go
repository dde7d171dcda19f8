// Package backlog counts, purges and describes what waits in a sharded queue: on the
// broker, in this member's readers, and in those of its peers.
package backlog

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// A count is repeated until it holds still, since a message on its way to a
	// reader shows nowhere.
	maxSamples  = 9
	sampleDelay = 500 * time.Microsecond
)

// Queue looks at all parts of one sharded queue. It is safe for concurrent use.
type Queue struct {
	*sharded.Queue
	Publishing *publish.Queue
	Consumers  *consume.Queue
	Forwarder  *inlet.Forwarder

	lastPoll atomic.Pointer[poll]
	recent   recent
	// blockers holds, by the name of a job, why it keeps a layout change waiting.
	blockers sync.Map
}

// Attended implements publish.Consumers.
func (q *Queue) Attended() bool {
	return q.Consumers.Attached()+q.VHost.Peers.Share(q.Layout()).Consumers > 0
}

// places lists all where the queue's messages may wait on the broker, in the order in which they pass.
// Of the side queues of streams, it has those of the groups that are wanted.
func (q *Queue) places(l *layout.Layout, wanted func(group string) bool) (all []backend.Shards) {
	if inlet := l.Inlet(); inlet != nil {
		all = append(all, inlet.Shards())
	}
	for _, g := range l.Generations() {
		all = append(all, l.ShardsOf(g))
	}
	for _, side := range q.Sides() {
		if side.InUse() && (!side.Grouped || wanted(side.Group)) {
			all = append(all, side.Shards())
		}
	}
	return all
}

func only(group string) func(string) bool { return func(other string) bool { return other == group } }

func isInlet(s *backend.Shards) bool { return strings.HasSuffix(s.ID, layout.InletSuffix) }

// Count is of the messages that no app holds, as in queue.declare: those on the broker,
// and those that the pool's sidecars have buffered.
type Count struct {
	Messages int
	// Coming is how many of them may yet reach this member's readers: those in the inlet, and in shards that no peer owns.
	Coming int
	// moving says that messages were on their way from the inlet.
	moving bool
}

// Count asks the broker and the pool.
func (q *Queue) Count(ctx context.Context) (Count, error) {
	q.recent.noteAsked()
	return q.countAndRemember(ctx, maxSamples)
}

func (q *Queue) countSteadily(ctx context.Context, limit int, askPeers func() []peerShare) (Count, error) {
	previous := -1
	for samples := 1; ; samples++ {
		l, group := q.Layout(), q.DefaultGroupName()
		places := q.places(l, only(group))
		count, err := q.sample(ctx, places, group, askPeers())
		if err != nil && q.Layout() == l && len(q.places(l, only(group))) == len(places) || samples == limit || err == nil && count.Messages == previous && !count.moving {
			return count, err
		}
		previous = count.Messages
		if count.moving {
			wait.Sleep(ctx, sampleDelay<<samples)
		}
	}
}

// InShards implements publish.Consumers. The group that is furthest ahead counts, so
// that one which nobody uses stops nothing.
func (q *Queue) InShards(ctx context.Context) (int, error) {
	l, least, peers := q.Layout(), math.MaxInt, q.askPeers(ctx, false)
	for _, group := range l.StreamGroups(q.DefaultGroupName()) {
		// During a take-over the real queue is an old generation, and the broker counts it.
		ours := slices.DeleteFunc(q.places(l, only(group)), func(s backend.Shards) bool { return s.External })
		count, err := q.sample(ctx, ours, group, peers)
		if err != nil {
			return 0, err
		}
		least = min(least, count.Messages)
	}
	return least, nil
}

func (q *Queue) sample(ctx context.Context, places []backend.Shards, group string, peers []peerShare) (count Count, err error) {
	for _, s := range places {
		backlogs, err := q.Backlogs(ctx, s, group)
		if err != nil {
			return Count{}, err
		}
		var held, ready int
		var elsewhere []int
		if isInlet(&s) {
			held = q.heldByForwarders(&s, backlogs, peers)
			count.Coming += held
		} else {
			held = q.heldByReaders(&s, group, backlogs, peers)
			elsewhere = q.VHost.Peers.Owned(reconcile.ClaimName(q.Layout(), s, reconcile.Group{Name: group}))
		}
		for shard, b := range backlogs {
			ready += int(max(0, b.Messages))
			if b.Messages > 0 && !slices.Contains(elsewhere, shard) {
				count.Coming += int(b.Messages)
			}
		}
		count.Messages += ready + held
		// A forwarder that has room leaves nothing in its inlet for long.
		flowing := held > 0 || ready > 0 && backlogs[0].Readers > 0
		count.moving = count.moving || isInlet(&s) && flowing && !q.Publishing.Room.Full()
	}
	return count, nil
}

func (q *Queue) heldByForwarders(s *backend.Shards, backlogs []backend.Backlog, peers []peerShare) int {
	own := q.Forwarder.Holdings(s.ID, backlogs)
	held := own.Buffered + own.Unacked
	for _, peer := range peers {
		held += peer.Forwarding[q.Layout().ID]
	}
	return held
}

// heldByReaders counts what the pool's readers have taken and no app holds. A
// stream's backlog includes all that they have taken, so it is corrected.
func (q *Queue) heldByReaders(s *backend.Shards, group string, backlogs []backend.Backlog, peers []peerShare) (held int) {
	for _, readers := range q.Consumers.Readers() {
		if readers.Name() == group || !s.HasGroups() {
			held += readers.Holdings(s.ID, backlogs).Buffered
		}
	}
	for _, peer := range peers {
		for _, report := range peer.groups {
			place := report.Place(s.ID)
			if place == nil || s.HasGroups() && report.Group != group {
				continue
			}
			shards := place.Shards
			for i, shard := range shards[:min(len(backlogs), len(shards))] {
				switch b, next := &backlogs[i], peer.Next[shard.Name+"/"+group]; {
				case !s.HasGroups():
					held += shard.Buffered
				case next > 0:
					b.Messages = min(b.Messages-int64(shard.Buffered+shard.Unacked), int64(b.End)-int64(next))
					held += shard.Buffered
				default:
					b.Messages -= int64(shard.Unacked)
				}
			}
		}
	}
	return held
}

// peerShare is a peer's report, with its entries for this queue.
type peerShare struct {
	peers.Report
	// groups is never empty. Only its first entry carries the queue's counters.
	groups []status.QueueReport
}

// askPeers asks only when some peer reads the queue or forwards its inlet.
func (q *Queue) askPeers(ctx context.Context, fresh bool) (shares []peerShare) {
	if share := q.VHost.Peers.Share(q.Layout()); !share.Reads && !share.Forwards {
		return nil
	}
	for _, report := range q.VHost.Peers.Reports(ctx, fresh) {
		share := peerShare{Report: report}
		for _, entry := range report.Queues {
			if entry.VHost == q.VHost.Name && entry.Name == q.Name {
				share.groups = append(share.groups, entry)
			}
		}
		if share.groups != nil {
			shares = append(shares, share)
		}
	}
	return shares
}
