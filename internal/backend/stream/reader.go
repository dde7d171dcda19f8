package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

const (
	// saveEvery is how often a position that moves is saved.
	saveEvery = 500 * time.Millisecond
	// noteTimeout bounds a use of the notes that a reader can do without, since an alarm can block it.
	noteTimeout = 2 * time.Second
	// groupNoteTimeout is how long a group's reader waits for its note, before it lets another try.
	groupNoteTimeout = 10 * time.Second
)

var (
	errReleased = errors.New("the reader was closed")
	errDemoted  = errors.New("the broker gave the partition to another reader")
)

// reader is the goroutine behind one handle.
type reader struct {
	*handle
	source *source
	shard  int
	sink   backend.Sink
	// life ends when the source closes or the stream fails. untilClose ends early, with Close, so saving uses life.
	life, untilClose context.Context
	endLife          context.CancelCauseFunc

	link     *link
	bookmark bookmark
	// place is the single active consumer. It also fills the first read-ahead.
	place *streamwire.Subscription
	// turns gets its promotion. relief is nil unless the reader is in the second group too.
	turns        <-chan struct{}
	relief       *relief
	ahead        *readAhead
	overdrawn    bool
	awaitingRoom atomic.Bool

	tracker ackTracker
	chunk   streamwire.Chunk
	decoder streammsg.Decoder
	batch   []backend.Delivery
	// inherited is the seen mark that earlier readers left. Messages below it count as redelivered.
	inherited uint64
	stride    stride
	// noteEnd is the position from which the loaded note says nothing, or 0.
	noteEnd uint64

	end endSearch
	upkeep
}

func (r *reader) run() (err error) {
	defer func() {
		if errors.Is(err, errReleased) {
			err = nil
		}
	}()
	r.bookmark = newBookmark(&r.source.shards, r.shard, r.source.Position)
	r.link, err = r.source.client.readers.forStream(r.untilClose, r.bookmark.stream)
	if err != nil {
		return err
	}
	defer r.link.release()
	r.bookmark.link, r.decoder.Stream = r.link, r.bookmark.stream
	r.conn.Store(r.link.Conn)
	// When leaving fails, the connection ends, which has the same effect.
	defer func() { _ = r.leave() }()

	if err := r.awaitTurn(r.untilClose); err != nil {
		return err
	}
	defer r.stale.Store(true)
	ctx := r.life
	if err := r.activate(ctx); err != nil {
		return err
	}
	r.place.Begin(streamwire.FromOffset(r.tracker.next))
	r.sink.Deliver(nil)
	return r.read(ctx)
}

// streamEnded is called from a connection's goroutine. The broker may have promoted another reader.
func (r *reader) streamEnded(reason error) {
	r.endLife(reason)
	r.stale.Store(true)
}

// leave ends the reader's subscriptions and frees what it holds.
func (r *reader) leave() error {
	if r.place == nil {
		return nil
	}
	err := cmp.Or(r.endReadAhead(), r.leaveRelief(), r.link.cancel(r.place))
	r.place = nil
	return err
}

// activate finds where to start, and saves that for a new group.
func (r *reader) activate(ctx context.Context) error {
	b := &r.bookmark
	if err := b.load(ctx); err != nil {
		return err
	}
	first, end, err := b.roughBounds(ctx)
	if err == nil && (!b.saved || max(b.next, b.seen) > end) {
		first, end, err = b.bounds(ctx)
	}
	if err != nil {
		return err
	}
	// A position can lie past the end when the broker lost what it had not synced.
	// A replica's end proves no such thing: it may lag.
	if r.link.standsIn() {
		end = max(end, b.next, b.seen)
	}
	start := min(max(b.next, first), end)
	if (b.saved || r.source.FromStart) && b.next < first {
		r.overtaken()
	}
	r.tracker.next, r.inherited = start, min(b.seen, end)
	if r.inherited > start {
		if err := r.loadNote(); err != nil {
			return err
		}
	}
	if b.saved && start == b.next && b.seen != seenAll {
		return nil
	}
	b.storeNext(start)
	return b.saveSeen(ctx, r.inherited)
}

func (r *reader) overtaken() {
	r.source.client.options.Logger.Warn("retention removed messages before they were read", "stream", r.bookmark.stream, "group", r.bookmark.name)
	if r.source.Overtaken != nil {
		r.source.Overtaken(r.shard)
	}
}

// loadNote finds what was acked beyond the position. A group's reader must not start without it: those messages
// would come again, and unflagged, since a hand-over lists only unsettled messages as seen.
func (r *reader) loadNote() error {
	ofGroup, timeout := r.bookmark.hasGroup(), noteTimeout
	if ofGroup {
		timeout = groupNoteTimeout
	}
	ctx, cancel := context.WithTimeout(r.untilClose, timeout)
	defer cancel()
	note, err := r.source.client.options.Notes.Load(ctx, r.bookmark.note)
	if err != nil && ofGroup {
		return cmp.Or(context.Cause(r.untilClose), fmt.Errorf("read the last reader's acks from the control log: %w", err))
	}
	if err == nil && len(note) > 0 {
		var acked ackedNote
		acked, err = decodeAcked(note)
		r.noteEnd = 1
		if spans := acked.spans; acked.appliesTo(r.tracker.next, r.inherited) {
			r.tracker.ahead, r.tracker.newest, r.noteEnd = spans, acked.newest, spans[len(spans)-1].to
		}
	}
	if err != nil {
		r.source.client.options.Logger.Warn("some acked messages may come again", "stream", r.bookmark.stream, "reason", err)
	}
	return nil
}

func (r *reader) saveNote(ctx context.Context, note []byte) error {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	return r.source.client.options.Notes.Save(ctx, r.bookmark.note, note)
}

func (r *reader) read(ctx context.Context) error {
	ticker := time.NewTicker(saveEvery)
	defer ticker.Stop()
	var asked asks
	for ticked := false; ; {
		asked = r.collect(asked.acks)
		r.tracker.ack(asked.acks)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case r.stale.Load():
			return cmp.Or(context.Cause(ctx), errDemoted)
		case r.ahead.link.Err() != nil:
			return r.ahead.link.Err()
		case !r.link.Fresh():
			return cmp.Or(r.link.Err(), streamwire.ErrSilent)
		case asked.close:
			return r.handOver(ctx, asked.firstUnseen)
		}
		if err := r.step(ctx, asked.findEnd, ticked); err != nil {
			return err
		}
		ticked = false
		select {
		case <-r.wakeup:
		case <-ticker.C:
			ticked = true
		case <-r.link.Done():
		case <-ctx.Done():
		}
	}
}

func (r *reader) step(ctx context.Context, findEnd, ticked bool) error {
	if findEnd {
		if err := r.seekEnd(ctx, true); err != nil {
			return err
		}
	}
	if ticked {
		if err := r.keepUp(ctx); err != nil {
			return err
		}
	}
	if err := r.deliver(ctx); err != nil {
		return err
	}
	if err := r.refill(ctx); err != nil {
		return err
	}
	return r.checkEnd(ctx)
}

// handOver saves all that the next reader needs, while this one still holds the partition.
func (r *reader) handOver(ctx context.Context, firstUnseen uint64) error {
	b, position := &r.bookmark, r.tracker.position()
	seen := max(r.inherited, min(firstUnseen, r.tracker.next), r.tracker.ackedEnd)
	spans := r.tracker.ackedBelow(seen)
	var noteErr error
	if len(spans) > 0 {
		if err := r.saveNote(ctx, ackedNote{r.tracker.newest, position, spans}.encode()); err != nil {
			noteErr = fmt.Errorf("acks beyond a gap were not saved, so those messages will come again: %w", err)
		}
	} else if r.noteEnd > 0 {
		// A failure does no harm, since the note lists nothing above the position.
		_ = r.saveNote(ctx, nil)
	}
	if seen != b.seen {
		b.storeSeen(seen)
	}
	if err := cmp.Or(b.saveNext(ctx, position), noteErr); err != nil {
		return err
	}
	if leaver, ok := r.sink.(backend.Leaver); ok {
		leaver.Leaving(false)
	}
	return nil
}
