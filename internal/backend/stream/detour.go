package stream

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// uploaderLinger is how long a partition keeps an unused uploader.
	uploaderLinger = time.Second
	// commitGrace is the time that the broker gets to finish a commit whose
	// answer was lost, before the partition is searched for the record.
	commitGrace = time.Second
)

var errRefused = errors.New("the broker refused a message that is too large for a stream frame")

// detour is the progress of a record that is too large for a stream frame, and so goes over
// AMQP 0-9-1. It has no publishing id there, so the broker would not drop a repeat of it.
type detour struct {
	mark string
	// inDoubt says that a commit went unanswered. If it took effect, the record
	// lies at or after the offset from.
	inDoubt bool
	from    uint64
}

// detours sends one partition's oversized records, while its other batches wait.
type detours struct {
	writer   *writer
	outbox   *outbox
	link     *link
	uploader *rabbit.Uploader
	alarmed  atomic.Bool
}

// serve returns when the publisher ends, or is to give up its place.
func (d *detours) serve(publisher *streamwire.Publisher) {
	defer d.hangUp()
	crowding := time.NewTicker(crowdedLinger)
	defer crowding.Stop()
	pauses := wait.Backoff{First: minRedial, Most: maxRedial}
	var idle <-chan time.Time
	for {
		select {
		case <-d.link.Done():
			return
		case <-publisher.Done():
			return
		case <-d.writer.ctx.Done():
			return
		case <-crowding.C:
			if d.writer.shouldYield(d.outbox) {
				return
			}
		case <-idle:
			d.hangUp()
		case <-d.outbox.detourDue:
			done := d.attempt()
			idle = time.After(uploaderLinger)
			if done {
				pauses.Reset()
				continue
			}
			pauses.Sleep(d.writer.ctx)
			d.outbox.detourDue.Raise()
		}
	}
}

func (d *detours) hangUp() {
	if d.uploader != nil {
		d.uploader.Close()
		d.uploader = nil
	}
}

// attempt tries to store the oldest batch, and reports whether it needs no further attempt.
func (d *detours) attempt() (done bool) {
	w, o := d.writer, d.outbox
	ctx, abandon := context.WithCancelCause(w.ctx)
	defer abandon(nil)
	w.mu.Lock()
	if len(o.batches) == 0 || o.batches[0].detour == nil {
		w.mu.Unlock()
		return true
	}
	b := o.batches[0]
	o.abandon = abandon
	w.mu.Unlock()

	err := d.store(ctx, b)
	if err != nil {
		d.hangUp()
	}
	w.settle(o, func() (count int, outcome error) {
		o.abandon, done = nil, true
		o.setFault(nil)
		switch {
		case err == nil:
			return 1, nil
		case ctx.Err() != nil:
			return len(o.batches), context.Cause(ctx)
		case errors.Is(err, errRefused):
			return 1, streamError(o.stream, err)
		}
		o.fault, done = err, false
		return 0, nil
	})
	return done
}

func (d *detours) store(ctx context.Context, b *batch) error {
	record, progress := b.Records()[0], b.detour
	if progress.inDoubt {
		found, err := d.search(ctx, progress, len(record.Data))
		if found || err != nil {
			return err
		}
	} else {
		stats, err := d.link.Stats(ctx, d.outbox.stream)
		if err != nil {
			return err
		}
		progress.mark, progress.from = rand.Text(), uint64(max(0, stats.Committed))
	}
	err := d.upload(ctx, streammsg.Envelope{Record: record.Data, Filter: record.Filter, Mark: progress.mark})
	if isRefusal(err) {
		return fmt.Errorf("%w: %w", errRefused, err)
	}
	if err != nil {
		return err
	}
	progress.inDoubt = true
	err = d.uploader.Commit(ctx)
	if errors.Is(err, rabbit.ErrNoQueue) {
		return streamwire.NoSuchStream
	}
	return err
}

func (d *detours) upload(ctx context.Context, envelope streammsg.Envelope) (err error) {
	// An alarm that came while the uploader was idle is told only to a new one.
	if d.alarmed.Load() {
		d.hangUp()
	}
	if d.uploader == nil {
		d.alarmed.Store(false)
		options := &d.writer.client.options
		d.uploader, err = rabbit.NewUploader(ctx, options.Dialer, options.VHost, "large stream messages", d.blocked)
		if err != nil {
			return err
		}
	}
	properties, body := envelope.Content(d.uploader.FrameMax())
	return d.uploader.Upload(ctx, d.outbox.stream, &properties, body)
}

// blocked passes on an alarm that holds up a record. Unlike the stream protocol,
// AMQP 0-9-1 is stopped by a memory alarm too.
func (d *detours) blocked(active bool) {
	d.writer.mu.Lock()
	defer d.writer.mu.Unlock()
	d.alarmed.Store(active)
	switch o := d.outbox; {
	case o.abandon == nil:
	case active:
		o.setFault(errAlarm)
	default:
		o.setFault(nil)
	}
}

// search reports whether a record in doubt was stored.
func (d *detours) search(ctx context.Context, progress *detour, size int) (bool, error) {
	if !wait.Sleep(ctx, commitGrace) {
		return false, context.Cause(ctx)
	}
	stream := d.outbox.stream
	stats, err := d.link.committed(ctx, stream)
	if err != nil {
		return false, err
	}
	finder := &markFinder{mark: []byte(progress.mark), smallest: size / 2}
	err = d.link.scanWith(ctx, streamwire.Request{Stream: stream, From: streamwire.FromOffset(progress.from)}, finder, func(headers []streamwire.ChunkHeader) int {
		if finder.found.Load() || int64(headers[len(headers)-1].First) >= stats.Last {
			return 0
		}
		return 2 * min(len(headers), maxCountedChunks)
	})
	if finder.found.Load() {
		return true, nil
	}
	return false, err
}

// markFinder looks into the chunks that are large enough to hold a record.
type markFinder struct {
	headerList
	mark     []byte
	smallest int
	found    atomic.Bool
}

func (f *markFinder) Offer(header streamwire.ChunkHeader) bool {
	f.headerList.Offer(header)
	return header.Size >= f.smallest
}

func (f *markFinder) Receive(chunk streamwire.Chunk) {
	// The broker writes a record from AMQP 0-9-1 into no sub-entry.
	if bytes.Contains(chunk.Unread(), f.mark) {
		f.found.Store(true)
	}
}

// isRefusal reports whether the broker will refuse the record again.
func isRefusal(err error) bool {
	err = rabbit.Typed(err)
	return wire.HasCode(err, wire.PreconditionFailed) || wire.HasCode(err, wire.AccessRefused)
}
