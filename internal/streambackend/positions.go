package streambackend

import (
	"cmp"
	"context"
	"sort"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/streamwire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// A backlog is counted exactly as far as both limits reach.
	maxCountedChunks = 2048
	maxCountedBytes  = 1 << 20

	parallelQueries = 8
)

// Position is where a group stands in one partition.
type Position struct {
	// First is the oldest offset, and End the one after the newest message.
	First, End uint64
	// Next is the first offset that is not acked. It is First for a new group,
	// and below First when retention overtook the group.
	Next  uint64
	Saved bool
	// Backlog counts the messages from Next to End. A large one includes the
	// offsets that saved positions took.
	Backlog uint64
	// Bytes estimates the partition's size from its first and last chunks.
	Bytes uint64
	// FirstTime and NextTime say when the oldest message and the one at Next
	// were written. They are zero when there is none.
	FirstTime, NextTime time.Time
	// LastTime says when the newest message was written.
	LastTime time.Time
}

// Positions describes each partition, and writes nothing.
func (c *Client) Positions(ctx context.Context, g routing.Generation, group string) ([]Position, error) {
	return c.Backlogs(ctx, g, group, func(string) []byte { return nil }, Purged{})
}

// Purged says where the last purge of a generation ended.
type Purged struct {
	// Ends has each partition's first survivor.
	Ends []uint64
	// Written is when the newest purged message was stored, in Unix milliseconds.
	Written int64
}

// Backlogs is Positions with what the group has acked beyond a gap left out of each
// backlog, and what was purged. The function returns a note as it was last seen.
func (c *Client) Backlogs(ctx context.Context, g routing.Generation, group string, note func(key string) []byte, purged Purged) ([]Position, error) {
	positions := make([]Position, g.Shards)
	err := c.eachBookmark(ctx, &g, group, func(ctx context.Context, shard int, b *bookmark) (err error) {
		if acked, err := decodeAcked(note(b.note)); err == nil && acked.appliesTo(b.next, b.seen) {
			b.acked = acked.spans
		}
		if shard < len(purged.Ends) {
			b.purgedEnd, b.purgedAt = purged.Ends[shard], purged.Written
		}
		positions[shard], err = b.position(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	return positions, nil
}

// Seek overwrites a group's positions. None of its readers may be active.
// What the group was given before comes again as redelivered.
func (c *Client) Seek(ctx context.Context, g routing.Generation, group string, to routing.Start, notes backend.Notes) error {
	return c.eachBookmark(ctx, &g, group, func(ctx context.Context, _ int, b *bookmark) error {
		next, end, err := b.locate(ctx, to)
		if err != nil {
			return err
		}
		// A note cannot hide anything from the end on, and a purge must work
		// while an alarm blocks the notes.
		if notes != nil && next < end {
			if err := removeNote(ctx, notes, b.note); err != nil {
				return err
			}
		}
		b.storeSeen(max(b.seen, b.next))
		return b.saveNext(ctx, next)
	})
}

// Begin saves where a group starts, in the partitions where it has no position.
// With replays, all that they hold once it reads them comes as redelivered.
func (c *Client) Begin(ctx context.Context, g routing.Generation, group string, at routing.Start, replays bool) error {
	return c.eachBookmark(ctx, &g, group, func(ctx context.Context, _ int, b *bookmark) error {
		if b.saved {
			return nil
		}
		next, _, err := b.locate(ctx, at)
		if err != nil {
			return err
		}
		var seen uint64
		if replays {
			seen = seenAll
		}
		b.storeNext(next)
		return b.saveSeen(ctx, seen)
	})
}

// Preview describes each partition as a group would find it that began at a place.
func (c *Client) Preview(ctx context.Context, g routing.Generation, at routing.Start) ([]Position, error) {
	positions := make([]Position, g.Shards)
	err := c.eachBookmark(ctx, &g, "", func(ctx context.Context, shard int, b *bookmark) error {
		now, err := b.position(ctx)
		if err == nil {
			b.saved = true
			b.next, err = b.resolve(ctx, at, now.First, now.End)
		}
		if err == nil {
			positions[shard], err = b.position(ctx)
		}
		return err
	})
	return positions, err
}

func (b *bookmark) locate(ctx context.Context, place routing.Start) (offset, end uint64, err error) {
	first, end, err := b.bounds(ctx)
	if err == nil {
		offset, err = b.resolve(ctx, place, first, end)
	}
	return offset, end, err
}

func removeNote(ctx context.Context, notes backend.Notes, key string) error {
	if note, err := notes.Load(ctx, key); err != nil || len(note) == 0 {
		return err
	}
	return notes.Save(ctx, key, nil)
}

func (c *Client) eachBookmark(ctx context.Context, g *routing.Generation, group string, use func(context.Context, int, *bookmark) error) error {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.SetLimit(parallelQueries)
	for shard := range g.Shards {
		tasks.Go(func() error {
			b, err := newBookmark(g, shard, group)
			if err != nil {
				return err
			}
			if b.link, err = c.queries.forStream(ctx, b.stream); err != nil {
				return streamError(b.stream, err)
			}
			defer b.link.release()
			if err = b.load(ctx); err == nil {
				err = use(ctx, shard, &b)
			}
			return streamError(b.stream, err)
		})
	}
	return tasks.Wait()
}

func (b *bookmark) position(ctx context.Context) (Position, error) {
	stats, err := b.link.Stats(ctx, b.stream)
	if err != nil {
		return Position{}, err
	}
	first := uint64(max(0, stats.First))
	p := Position{First: first, End: first, Next: first, Saved: b.saved}
	if b.saved {
		p.Next = b.next
	}
	last, found, err := b.link.peek(ctx, b.stream, streamwire.Last)
	if !found {
		return p, err
	}
	oldest, _, err := b.link.peek(ctx, b.stream, streamwire.First)
	if err != nil {
		return p, err
	}
	p.End, p.LastTime, p.FirstTime = last.End(), last.Written, oldest.Written
	p.Bytes = (p.End - min(p.First, p.End)) * uint64(oldest.Size+last.Size) / max(1, oldest.Records+last.Records)
	// A reader that closes during a purge saves its own position over the purge's.
	// A partition that is younger than the purge has started its offsets over.
	if p.FirstTime.UnixMilli() <= b.purgedAt {
		p.Next = max(p.Next, b.purgedEnd)
	}
	if p.Next >= p.End {
		return p, nil
	}
	return p, b.count(ctx, &p)
}

// count fills in the backlog, of which there is some.
func (b *bookmark) count(ctx context.Context, p *Position) error {
	reached, chunks, size := max(p.Next, p.First), 0, 0
	err := b.link.scan(ctx, b.stream, streamwire.FromOffset(reached), func(headers []streamwire.ChunkHeader) int {
		for _, h := range headers {
			if from, to := max(h.First, reached), min(h.End(), p.End); from < to {
				if p.Backlog == 0 {
					p.NextTime = h.Written
				}
				p.Backlog, reached = p.Backlog+b.unacked(from, to), to
			}
			chunks, size = chunks+1, size+h.Size
		}
		if reached >= p.End {
			return 0
		}
		return min(chunks, maxCountedChunks-chunks, (maxCountedBytes-size)*chunks/max(1, size))
	})
	p.Backlog += b.unacked(reached, p.End)
	return err
}

// unacked counts the offsets of a range that no acked span covers.
func (b *bookmark) unacked(from, to uint64) uint64 {
	count := to - from
	first := sort.Search(len(b.acked), func(i int) bool { return b.acked[i].to > from })
	for _, s := range b.acked[first:] {
		if s.from >= to {
			break
		}
		count -= min(s.to, to) - max(s.from, from)
	}
	return count
}

// headerList is a subscriber that skips the data.
type headerList struct {
	mu      sync.Mutex
	headers []streamwire.ChunkHeader
}

func (h *headerList) Offer(header streamwire.ChunkHeader) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.headers = append(h.headers, header)
	return false
}

func (h *headerList) Receive(streamwire.Chunk) {}

func (h *headerList) take() (headers []streamwire.ChunkHeader) {
	h.mu.Lock()
	defer h.mu.Unlock()
	headers, h.headers = h.headers, nil
	return headers
}

// scan shows visit the headers of chunks that exist: one, and then as many
// more as it asks for.
func (l *link) scan(ctx context.Context, stream string, from streamwire.From, visit func([]streamwire.ChunkHeader) (more int)) error {
	return l.scanWith(ctx, stream, from, new(headerList), visit)
}

// headerTaker is a subscriber that keeps the headers of what it was offered.
type headerTaker interface {
	streamwire.Subscriber
	take() []streamwire.ChunkHeader
}

func (l *link) scanWith(ctx context.Context, stream string, from streamwire.From, list headerTaker, visit func([]streamwire.ChunkHeader) (more int)) error {
	s, err := l.subscribe(ctx, streamwire.Request{Stream: stream, From: from, Subscriber: list})
	if err != nil {
		return err
	}
	for {
		if err = l.Sync(ctx); err != nil {
			break
		}
		headers := list.take()
		if len(headers) == 0 {
			break
		}
		more := visit(headers)
		if more <= 0 {
			break
		}
		s.Credit(more)
	}
	return cmp.Or(err, l.cancel(s))
}

// peek returns the header of the first chunk from a place, if there is one.
func (l *link) peek(ctx context.Context, stream string, from streamwire.From) (header streamwire.ChunkHeader, found bool, err error) {
	err = l.scan(ctx, stream, from, func(headers []streamwire.ChunkHeader) int {
		header, found = headers[0], true
		return 0
	})
	return header, found && err == nil, err
}
