package engine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/streambackend"
	"github.com/shardproxy/shardproxy/internal/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// A count is repeated until it holds still, since a message on its way to a
	// reader shows nowhere.
	maxCountSamples  = 7
	countSampleDelay = 2 * time.Millisecond
)

// backlog is what the broker says of one shard.
type backlog struct {
	// messages are ready on a queue, and not acked on a stream.
	messages int64
	readers  int
	position streambackend.Position
}

type backlogKey struct {
	generation, group string
	shard             int
}

func everyShard(g *routing.Generation) []int {
	shards := make([]int, g.Shards)
	for i := range shards {
		shards[i] = i
	}
	return shards
}

// poll asks the broker about some shards of a generation.
func (q *Queue) poll(ctx context.Context, l *layout.Layout, g *routing.Generation, group string, shards []int) ([]backlog, error) {
	if len(shards) == 0 {
		return nil, nil
	}
	backlogs := make([]backlog, len(shards))
	if isStreamed(l, g) {
		notes := q.vhost.log.State().Notes
		note := func(key string) []byte { return notes[layout.NoteKey(g.ID, key)] }
		var purged streambackend.Purged
		if l.Purge != nil {
			purged = streambackend.Purged{Ends: l.Purge.Offsets[g.ID], Written: l.Purge.Written}
		}
		positions, err := q.vhost.streams.Backlogs(ctx, *g, Position(l, g, group), note, purged)
		if err != nil {
			return nil, err
		}
		for i, shard := range shards {
			backlogs[i] = backlog{messages: int64(positions[shard].Backlog), position: positions[shard]}
		}
		return backlogs, nil
	}
	names := make([]string, len(shards))
	for i, shard := range shards {
		names[i] = g.ShardName(shard)
	}
	counts, err := q.vhost.topology.Count(ctx, names)
	if err != nil {
		return nil, err
	}
	for i, count := range counts {
		backlogs[i] = backlog{messages: int64(count.Messages), readers: count.Consumers}
	}
	if fronts := frontsOf(l, g); fronts != nil {
		for i, shard := range shards {
			count, err := q.vhost.CountInlets(ctx, fronts[shard:shard+1])
			if err != nil {
				return nil, err
			}
			backlogs[i].messages += int64(count.Messages)
			backlogs[i].readers = max(backlogs[i].readers, count.Consumers)
		}
	}
	return backlogs, nil
}

// pollRemaining is poll for inlets. One that somebody deleted holds nothing.
func (q *Queue) pollRemaining(ctx context.Context, inlets *routing.Generation) ([]backlog, error) {
	backlogs := make([]backlog, inlets.Shards)
	for shard, name := range inlets.ShardNames() {
		count, err := q.vhost.CountInlets(ctx, []string{name})
		if err != nil {
			return nil, err
		}
		backlogs[shard] = backlog{messages: int64(count.Messages), readers: count.Consumers}
	}
	return backlogs, nil
}

// unread is the part of a backlog that no reader here has taken. The saved
// position of a stream is behind a live reader's own.
func (f *feed) unread(shard int, b backlog) int64 {
	if f == nil || !f.streamed || f.next[shard] == 0 {
		return b.messages
	}
	return min(b.messages, max(0, int64(b.position.End)-int64(f.next[shard])))
}

func (q *Queue) feed(group, generation string) *feed {
	for _, r := range q.readings {
		for _, f := range r.feeds {
			if f.generation.ID == generation && !f.leaving && (r.forwarder != nil || r.spec.name == group) {
				return f
			}
		}
	}
	return nil
}

// stores lists every place on the broker where the queue's messages may wait.
func stores(l *layout.Layout) []*routing.Generation {
	if inlets := inletsOf(l); inlets != nil {
		return append([]*routing.Generation{inlets}, l.Generations()...)
	}
	return l.Generations()
}

// Messages counts, as queue.declare does, the messages that no app holds:
// those on the broker and those that the pool's sidecars have buffered.
func (q *Queue) Messages(ctx context.Context) (int, error) {
	return q.count(ctx, func() []peerReport { return q.peerReports(ctx, false) })
}

// MessagesHere is Messages without what peers have buffered.
func (q *Queue) MessagesHere(ctx context.Context) (int, error) {
	return q.count(ctx, func() []peerReport { return nil })
}

func (q *Queue) count(ctx context.Context, askPeers func() []peerReport) (int, error) {
	group, previous := q.defaultGroup().name, -1
	for samples := 1; ; samples++ {
		l := q.Layout()
		count, moving, err := q.sample(ctx, l, stores(l), group, askPeers())
		if err != nil && q.Layout() == l || samples == maxCountSamples || err == nil && count == previous && !moving {
			return count, err
		}
		previous = count
		if moving {
			wait.Sleep(ctx, countSampleDelay<<samples)
		}
	}
}

// sample counts some generations, and reports whether messages are on their way from an inlet.
func (q *Queue) sample(ctx context.Context, l *layout.Layout, generations []*routing.Generation, group string, peers []peerReport) (count int, moving bool, err error) {
	for _, g := range generations {
		backlogs, err := q.poll(ctx, l, g, group, everyShard(g))
		if errors.Is(err, backend.ErrGone) && g.Backend == routing.Plain && g.ID != l.Generation.ID {
			backlogs, err = q.pollRemaining(ctx, g)
		}
		if err != nil {
			return 0, false, err
		}
		held := q.addHoldings(g, group, backlogs, peers)
		ready := 0
		for _, b := range backlogs {
			ready += int(max(0, b.messages))
		}
		count += ready + held
		// A forwarder that has room leaves nothing in its inlet for long.
		flowing := held > 0 || ready > 0 && backlogs[0].readers > 0
		moving = moving || strings.HasSuffix(g.ID, inletSuffix) && flowing && !q.room.full.Load()
	}
	return count, moving, nil
}

// addHoldings counts what the pool's readers have taken of a generation and no app
// holds. A stream's backlog includes all that they have taken, so it is corrected.
func (q *Queue) addHoldings(g *routing.Generation, group string, backlogs []backlog, peers []peerReport) (held int) {
	isInlet := strings.HasSuffix(g.ID, inletSuffix)
	q.mu.Lock()
	if f := q.feed(group, g.ID); f != nil {
		for shard := range backlogs {
			backlogs[shard].messages = f.unread(shard, backlogs[shard])
			if !isInlet {
				held += f.unit.Shards[shard].Holdings().Buffered
			}
		}
	}
	if isInlet && q.forwarder != nil {
		held += q.forwarder.holds()
	}
	q.mu.Unlock()
	for i := range peers {
		if isInlet {
			held += peers[i].Forwarding[q.Layout().ID]
		}
	}
	q.eachPeerReport(peers, func(peer *peerReport, report *status.QueueReport) {
		at := slices.IndexFunc(report.Generations, func(other status.GenerationReport) bool { return other.ID == g.ID })
		if at < 0 || g.Backend == routing.Stream && report.Group != group {
			return
		}
		for i, shard := range report.Generations[at].Shards[:min(len(backlogs), len(report.Generations[at].Shards))] {
			b, next := &backlogs[i], peer.Next[shard.Name+"/"+group]
			switch {
			case g.Backend != routing.Stream:
				held += shard.Buffered
			case next > 0:
				b.messages = min(b.messages-int64(shard.Buffered+shard.Unacked), int64(b.position.End)-int64(next))
				held += shard.Buffered
			default:
				b.messages -= int64(shard.Unacked)
			}
		}
	})
	return held
}
