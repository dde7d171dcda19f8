package stream

import (
	"cmp"
	"context"
	"errors"
	"sort"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// A backlog is counted exactly as far as both limits reach.
	maxCountedChunks = 2048
	maxCountedBytes  = 1 << 20

	parallelQueries = 8
)

// Count implements backend.Backend. It leaves out what was acked beyond a gap, and writes nothing unless the count is final.
func (c *Backend) Count(ctx context.Context, s backend.Shards, position string, which []int) ([]backend.Backlog, error) {
	backlogs := make([]backend.Backlog, len(which))
	var tasks errgroup.Group
	tasks.SetLimit(parallelQueries)
	for i, shard := range which {
		tasks.Go(func() error {
			err := c.withBookmark(ctx, newBookmark(&s, shard, position), func(b *bookmark) (err error) {
				if acked, err := decodeAcked(c.options.Notes.Peek(b.note)); err == nil && acked.appliesTo(b.next, b.seen) {
					b.acked = acked.spans
				}
				if shard < len(s.Purged.Ends) {
					b.purgedEnd, b.purgedAt = s.Purged.Ends[shard], s.Purged.Written
				}
				backlogs[i], err = b.backlog(ctx)
				if err != nil || !s.Final || backlogs[i].Messages > 0 {
					return err
				}
				if err := b.link.catchUp(ctx, b.stream); err != nil {
					return err
				}
				backlogs[i], err = b.backlog(ctx)
				return err
			})
			backlogs[i].Gone = errors.Is(err, backend.ErrGone)
			if backlogs[i].Gone {
				return nil
			}
			return err
		})
	}
	return backlogs, tasks.Wait()
}

// Purge implements backend.Backend. It frees no disk.
func (c *Backend) Purge(ctx context.Context, s backend.Shards, positions []string) (purged backend.Purged, err error) {
	for _, position := range positions {
		if err := c.Seek(ctx, s, position, routing.Start{Kind: routing.StartNext}); err != nil {
			return purged, err
		}
	}
	backlogs, err := c.Count(ctx, s, positions[0], s.All())
	for _, b := range backlogs {
		purged.Ends, purged.Written = append(purged.Ends, b.End), max(purged.Written, b.LastTime.UnixMilli())
	}
	return purged, err
}

// Seek implements backend.Positions. What the group was given before comes again as redelivered.
func (c *Backend) Seek(ctx context.Context, s backend.Shards, position string, to routing.Start) error {
	return c.eachBookmark(ctx, &s, position, func(ctx context.Context, _ int, b *bookmark) error {
		next, end, err := b.locate(ctx, to)
		if err != nil {
			return err
		}
		// A note cannot hide anything from the end on, and a purge must work
		// while an alarm blocks the notes.
		if next < end {
			if err := removeNote(ctx, c.options.Notes, b.note); err != nil {
				return err
			}
		}
		b.storeSeen(max(b.seen, b.next))
		return b.saveNext(ctx, next)
	})
}

// Begin implements backend.Positions.
func (c *Backend) Begin(ctx context.Context, s backend.Shards, position string, at routing.Start, replays bool) error {
	return c.eachBookmark(ctx, &s, position, func(ctx context.Context, _ int, b *bookmark) error {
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

// Preview implements backend.Positions.
func (c *Backend) Preview(ctx context.Context, s backend.Shards, at routing.Start) ([]backend.Backlog, error) {
	backlogs := make([]backend.Backlog, len(s.Names))
	err := c.eachBookmark(ctx, &s, "", func(ctx context.Context, shard int, b *bookmark) error {
		now, err := b.backlog(ctx)
		if err == nil {
			b.saved = true
			b.next, err = b.resolve(ctx, at, now.First, now.End)
		}
		if err == nil {
			backlogs[shard], err = b.backlog(ctx)
		}
		return err
	})
	return backlogs, err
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

func (c *Backend) eachBookmark(ctx context.Context, s *backend.Shards, position string, use func(context.Context, int, *bookmark) error) error {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.SetLimit(parallelQueries)
	for shard := range s.Names {
		tasks.Go(func() error {
			return c.withBookmark(ctx, newBookmark(s, shard, position), func(b *bookmark) error { return use(ctx, shard, b) })
		})
	}
	return tasks.Wait()
}

func (c *Backend) withBookmark(ctx context.Context, b bookmark, use func(*bookmark) error) (err error) {
	b.link, err = c.queries.forStream(ctx, b.stream)
	if err != nil {
		return streamError(b.stream, err)
	}
	defer b.link.release()
	err = b.load(ctx)
	if err == nil {
		err = use(&b)
	}
	return streamError(b.stream, err)
}

func (b *bookmark) backlog(ctx context.Context) (backend.Backlog, error) {
	stats, err := b.link.Stats(ctx, b.stream)
	if err != nil {
		return backend.Backlog{}, err
	}
	first := uint64(max(0, stats.First))
	p := backend.Backlog{Position: backend.Position{First: first, End: first, Next: first, Saved: b.saved}}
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
func (b *bookmark) count(ctx context.Context, p *backend.Backlog) error {
	reached, chunks, size := max(p.Next, p.First), 0, 0
	err := b.link.scan(ctx, b.stream, streamwire.FromOffset(reached), func(headers []streamwire.ChunkHeader) int {
		for _, h := range headers {
			if from, to := max(h.First, reached), min(h.End(), p.End); from < to {
				if p.Messages == 0 {
					p.NextTime = h.Written
				}
				p.Messages, reached = p.Messages+b.unacked(from, to), to
			}
			chunks, size = chunks+1, size+h.Size
		}
		if reached >= p.End {
			return 0
		}
		return min(chunks, maxCountedChunks-chunks, (maxCountedBytes-size)*chunks/max(1, size))
	})
	p.Messages += b.unacked(reached, p.End)
	return err
}

// unacked counts the offsets of a range that no acked span covers.
func (b *bookmark) unacked(from, to uint64) int64 {
	count := to - from
	first := sort.Search(len(b.acked), func(i int) bool { return b.acked[i].to > from })
	for _, s := range b.acked[first:] {
		if s.from >= to {
			break
		}
		count -= min(s.to, to) - max(s.from, from)
	}
	return int64(count)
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
	return l.scanWith(ctx, streamwire.Request{Stream: stream, From: from}, new(headerList), visit)
}

// headerTaker is a subscriber that keeps the headers of what it was offered.
type headerTaker interface {
	streamwire.Subscriber
	take() []streamwire.ChunkHeader
}

func (l *link) scanWith(ctx context.Context, request streamwire.Request, list headerTaker, visit func([]streamwire.ChunkHeader) (more int)) error {
	if l.scans.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	defer l.scans.Release(1)
	request.Subscriber = list
	s, err := l.subscribe(ctx, request)
	if err != nil {
		return err
	}
	for {
		err = l.Sync(ctx)
		if err != nil {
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
