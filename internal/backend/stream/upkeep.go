package stream

import (
	"context"
)

const (
	// quietTicks without a delivery bring the seen mark back to what was delivered.
	quietTicks = 4
	// A filtered reader looks every skipTicks for chunks that the broker skipped.
	skipTicks = 20
	// A saved position takes an offset too. Without minSkip, each save would give cause for another.
	minSkip = 16
	// Acks beyond a gap are saved when it has lasted for noteTicks, and notedAcks of them have come since the last time.
	noteTicks, notedAcks = 10, 1000
	// A larger note would crowd the control log. One that fails is tried again failedNoteTicks later, as it holds up deliveries.
	maxNotedSpans, failedNoteTicks = 1024, 120
)

// upkeep is the state of what a reader does on each tick.
type upkeep struct {
	ticks, idleTicks int
	// gap is the widest jump between chunks since the last tick.
	gap span
	// noteAt is the first tick at which acks may be saved, and saved the tracker's count of them when they last were.
	noteAt, saved int
}

func (r *reader) keepUp(ctx context.Context) error {
	if err := r.reviewRelief(ctx); err != nil {
		return err
	}
	r.ticks++
	r.idleTicks++
	b, position := &r.bookmark, r.tracker.position()
	if seen := max(r.inherited, r.tracker.next); r.idleTicks == quietTicks && seen < b.seen {
		b.storeSeen(seen)
	}
	if position != b.next {
		b.storeNext(position)
		r.noteAt = max(r.noteAt, r.ticks+noteTicks)
	}
	if r.tracker.ackedEnd <= position {
		r.saved = r.tracker.acks
	}
	if r.ticks >= r.noteAt && r.tracker.acks-r.saved >= notedAcks {
		r.noteAcks(ctx)
	}
	if r.noteEnd > 0 && position >= r.noteEnd {
		// One try: an alarm must not hold up every tick, and a passed note is harmless.
		r.noteEnd = 0
		if err := b.saveNext(ctx, position); err != nil {
			return err
		}
		_ = r.saveNote(ctx, nil)
	}
	// A stuck partition gives its read-ahead to the others.
	if r.idleTicks > 1 && r.windowFull() && r.inChunk() && !r.source.Account.HasRoom() {
		r.dropChunk()
		r.ahead.drop()
	}
	if r.source.wanted != nil && r.ticks%skipTicks == 0 && r.end.state == endNotSought {
		if err := r.seekEnd(ctx, false); err != nil {
			return err
		}
	}
	return r.checkGap(ctx)
}

// noteAcks keeps a crash from repeating all that was acked behind a message which an app holds for long.
func (r *reader) noteAcks(ctx context.Context) {
	spans := r.tracker.ackedBelow(max(r.inherited, r.tracker.ackedEnd))
	spans = spans[:min(len(spans), maxNotedSpans)]
	r.noteAt = r.ticks + noteTicks
	if len(spans) == 0 {
		return
	}
	r.noteEnd = spans[len(spans)-1].to
	if r.saveNote(ctx, ackedNote{r.tracker.newest, r.tracker.position(), spans}.encode()) != nil {
		r.noteAt = r.ticks + failedNoteTicks
		return
	}
	r.saved = r.tracker.acks
}

// checkGap tells retention from the usual gaps, which saved positions and
// filters leave. Only after retention is there nothing before the gap's end.
func (r *reader) checkGap(ctx context.Context) error {
	gap := r.gap
	r.gap = span{}
	// Each segment starts with a tracking record.
	if gap.to-gap.from <= 1 {
		return nil
	}
	stats, err := r.link.Stats(ctx, r.bookmark.stream)
	if err == nil && stats.First > int64(gap.from)+1 {
		r.overtaken()
	}
	return err
}

// endSearch looks for the place where the stream ended at some moment.
type endSearch struct {
	state endState
	// report says that the sink asked.
	report bool
	// chunk is the first offset of the last chunk then, or -1.
	chunk int64
	// offset is where delivery must get to, once the end is located.
	offset uint64
}

type endState uint8

const (
	endNotSought endState = iota
	endSought
	endLocated
)

func (r *reader) seekEnd(ctx context.Context, report bool) error {
	if report && r.link.standsIn() {
		if err := r.link.catchUp(ctx, r.bookmark.stream); err != nil {
			return err
		}
	}
	stats, err := r.link.committed(ctx, r.bookmark.stream)
	r.end = endSearch{state: endSought, report: report, chunk: stats.Last}
	return err
}

func (r *reader) checkEnd(ctx context.Context) error {
	if r.end.state == endSought {
		if err := r.locateEnd(ctx); err != nil {
			return err
		}
	}
	if r.end.state != endLocated || r.tracker.next < r.end.offset {
		return nil
	}
	if r.end.chunk > int64(r.tracker.next+minSkip) && r.source.wanted != nil {
		r.tracker.pass(uint64(r.end.chunk))
	}
	r.end.state = endNotSought
	if r.end.report {
		r.sink.ReachedEnd()
	}
	return nil
}

// locateEnd cannot wait for the last chunk, which may hold only positions or be
// filtered out. But the broker spends credit at once, so some that is left
// after a round trip shows that it had nothing more to send.
func (r *reader) locateEnd(ctx context.Context) error {
	reached := func(s readAheadState) bool { return s.last.Records > 0 && int64(s.last.First) >= r.end.chunk }
	state := r.ahead.state()
	if !reached(state) {
		if state.broken || state.credits == 0 || state.chunks > 0 || r.inChunk() {
			return nil
		}
		r.ahead.subscription.Credit(0)
		if err := r.ahead.link.Sync(ctx); err != nil {
			return err
		}
		state = r.ahead.state()
		if state.broken || state.credits == 0 {
			return nil
		}
	}
	r.end.state, r.end.offset = endLocated, state.last.End()
	return nil
}
