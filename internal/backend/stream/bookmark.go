package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// defaultGroup is the consumer name of the group "".
	defaultGroup = "shardproxy"

	seenSuffix = ".shardproxy-seen-v1"
	// seenBias keeps the seen mark above every offset. Retention erases a stored
	// number that is below the first, and the group would then look new.
	seenBias = 1 << 62
	// seenAll is a seen mark that the next reader lowers to the stream's end.
	seenAll = 1 << 61

	commitPoll    = 2 * time.Millisecond
	commitTimeout = 10 * time.Second
)

var errNotStored = errors.New("the broker did not store the position")

// bookmark is a group's place in one partition, as the stream itself holds it.
type bookmark struct {
	// acked lists what was acked beyond the position, for counting.
	acked []span
	// purgedEnd and purgedAt are from backend.Purged, also for counting.
	purgedEnd uint64
	purgedAt  int64

	link   *link
	stream string
	name   string
	// note is the key of the offsets that are acked beyond next.
	note string

	// next is the first offset that is not acked.
	next uint64
	// seen is the seen mark: no app has been given a message at or after this offset.
	seen uint64
	// saved is false for a new group.
	saved bool
}

func newBookmark(s *backend.Shards, shard int, position string) bookmark {
	name := cmp.Or(position, defaultGroup)
	// A note whose key starts with the ID goes with its generation.
	return bookmark{stream: s.Names[shard], name: name, note: fmt.Sprintf("%s/acked/%[1]s/%d/%s", s.ID, shard, name)}
}

// hasGroup is false for a consumer that reads by itself, whose numbers retention should erase.
func (b *bookmark) hasGroup() bool { return !strings.HasPrefix(b.name, backend.PrivatePosition) }

// bias is added to the seen mark as it is stored.
func (b *bookmark) bias() uint64 {
	if b.hasGroup() {
		return seenBias
	}
	return 0
}

func (b *bookmark) load(ctx context.Context) error {
	last, hasLast, err := b.link.QueryOffset(ctx, b.name, b.stream)
	if err != nil {
		return err
	}
	seen, hasSeen, err := b.link.QueryOffset(ctx, b.name+seenSuffix, b.stream)
	b.next, b.saved = 0, hasLast || hasSeen
	if hasLast {
		b.next = last + 1
	}
	b.seen = max(seen, b.bias()) - b.bias()
	return err
}

// storeNext saves the last acked offset, as native clients do. For a group
// that has acked nothing it wraps around, and they read it as -1.
func (b *bookmark) storeNext(next uint64) {
	b.next = next
	b.link.StoreOffset(b.name, b.stream, next-1)
}

func (b *bookmark) storeSeen(seen uint64) {
	b.seen = seen
	b.link.StoreOffset(b.name+seenSuffix, b.stream, b.bias()+seen)
}

// verify returns once the number and all stores before it would survive the
// loss of the leader.
func (b *bookmark) verify(ctx context.Context, name string, want uint64) error {
	got, found, err := b.link.QueryOffset(ctx, name, b.stream)
	if err != nil {
		return err
	}
	if !found || got != want {
		return errNotStored
	}
	_, err = b.link.committed(ctx, b.stream)
	return err
}

// saveNext stores only when it must, since each store adds a chunk and an app
// that polls closes readers all the time. Retention may have erased the number.
func (b *bookmark) saveNext(ctx context.Context, next uint64) error {
	if next == b.next {
		if err := b.verify(ctx, b.name, next-1); !errors.Is(err, errNotStored) {
			return err
		}
	}
	b.storeNext(next)
	return b.verify(ctx, b.name, next-1)
}

func (b *bookmark) saveSeen(ctx context.Context, seen uint64) error {
	b.storeSeen(seen)
	return b.verify(ctx, b.name+seenSuffix, b.bias()+seen)
}

// committed waits until what the stream holds now can be read. A chunk that
// the leader has written may still wait for its replicas.
func (l *link) committed(ctx context.Context, stream string) (streamwire.Stats, error) {
	stats, err := l.Stats(ctx, stream)
	deadline := time.Now().Add(commitTimeout)
	for now, pause := stats, commitPoll; err == nil && now.Committed < stats.Last; pause += pause / 2 {
		if time.Now().After(deadline) || !wait.Sleep(ctx, pause) {
			return stats, cmp.Or(ctx.Err(), errors.New("too few of the stream's replicas answer"))
		}
		now, err = l.Stats(ctx, stream)
	}
	return stats, err
}

// bounds returns the first offset, and one between the messages that exist and
// those to come. Storing a number starts a chunk, whose offset is that place.
func (b *bookmark) bounds(ctx context.Context) (first, end uint64, err error) {
	if err := b.link.probe(ctx, b.stream, 0); err != nil {
		return 0, 0, err
	}
	return b.roughBounds(ctx)
}

// roughBounds writes nothing, so its end may lie before the last chunk's messages.
func (b *bookmark) roughBounds(ctx context.Context) (first, end uint64, err error) {
	stats, err := b.link.committed(ctx, b.stream)
	return uint64(max(0, stats.First)), uint64(max(0, stats.Last)), err
}

// resolve turns a start into an offset within the bounds.
func (b *bookmark) resolve(ctx context.Context, start routing.Start, first, end uint64) (uint64, error) {
	var from streamwire.From
	switch start.Kind {
	case routing.StartFirst:
		return first, nil
	case routing.StartNext:
		return end, nil
	case routing.StartOffset:
		return min(max(start.Offset, first), end), nil
	case routing.StartLast:
		from = streamwire.Last
	case routing.StartTime:
		from = streamwire.FromTime(start.Time)
	case routing.StartAgo:
		from = streamwire.FromTime(time.Now().Add(-start.Ago))
	default:
		return 0, fmt.Errorf("%q is not a place in a stream", start.Kind)
	}
	header, found, err := b.link.peek(ctx, b.stream, from)
	if !found {
		return end, err
	}
	return min(header.First, end), err
}
