package engine

import (
	"context"
	"errors"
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
	maxCountSamples  = 5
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
		positions, err := q.vhost.streams.Positions(ctx, *g, Position(l, g, group))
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
	here, err := q.MessagesHere(ctx)
	if err != nil {
		return 0, err
	}
	return max(0, here+q.heldByPeers(q.peerReports(ctx, false))), nil
}

// MessagesHere is Messages without what peers have buffered.
func (q *Queue) MessagesHere(ctx context.Context) (int, error) {
	group, previous := q.defaultGroup().name, -1
	for samples := 1; ; samples++ {
		l := q.Layout()
		count, moving, err := q.sample(ctx, l, group)
		if err != nil && q.Layout() == l || samples == maxCountSamples || err == nil && count == previous && !moving {
			return count, err
		}
		if previous = count; moving {
			wait.Sleep(ctx, countSampleDelay<<samples)
		}
	}
}

// sample also reports whether messages are on their way from an inlet.
func (q *Queue) sample(ctx context.Context, l *layout.Layout, group string) (count int, moving bool, err error) {
	for _, g := range stores(l) {
		backlogs, err := q.poll(ctx, l, g, group, everyShard(g))
		if errors.Is(err, backend.ErrGone) && g.Backend == routing.Plain && g.ID != l.Generation.ID {
			backlogs, err = q.pollRemaining(ctx, g)
		}
		if err != nil {
			return 0, false, err
		}
		q.mu.Lock()
		f, before := q.feed(group, g.ID), count
		for shard, b := range backlogs {
			count += int(f.unread(shard, b))
			if f == nil {
				continue
			}
			holdings := f.unit.Shards[shard].Holdings()
			if count += holdings.Buffered; f.reading.forwarder != nil {
				count += holdings.Unacked
			}
		}
		moving = moving || f != nil && f.reading.forwarder != nil && count > before
		q.mu.Unlock()
	}
	return count, moving, nil
}

// heldByPeers corrects the broker's counts for what peers' readers hold: a
// queue leaves out what is buffered, and a stream includes what is unacked.
func (q *Queue) heldByPeers(peers []peerReport) int {
	held, group := 0, q.defaultGroup().name
	q.eachPeerReport(peers, func(_ *peerReport, report *status.QueueReport) {
		for _, g := range report.Generations {
			for _, shard := range g.Shards {
				if g.Backend != string(routing.Stream) {
					held += shard.Buffered
				} else if report.Group == group {
					held -= shard.Unacked
				}
			}
		}
	})
	return held
}
