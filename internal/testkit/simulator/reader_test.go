package simulator

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
)

const (
	endPoll = 200 * ms
	// bypassPatience is how long the end of the real queue waits for its other consumers.
	bypassPatience = 10 * second
)

var errLost = errors.New("connection lost")

// sink is a backend.Sink for the model's entries.
type sink interface {
	Subscribed()
	deliver([]entry)
	ReachedEnd()
	closed(error)
}

// reader is a backend.Reader with both its ends: the member's and the broker's.
type reader struct {
	member   *member
	shards   backend.Shards
	name     string
	sink     sink
	up, down link

	// These are the member's end. A lost reader excuses a repeat.
	closing, finished, lost bool
	// search names the FindEnd that has no answer yet.
	search string
	// messages has what a pool got from it, by offset.
	messages map[uint64]*message

	// These are the broker's end.
	queue           *queue
	subscription    subscription
	ended, caughtUp bool
}

func (m *member) openReader(shards backend.Shards, shard int, to sink) *reader {
	r := &reader{member: m, shards: shards, name: shards.Names[shard], sink: to, messages: map[uint64]*message{}}
	r.subscription = subscription{
		reader: r, prefetch: shards.Prefetch, fenced: shards.Fenced, census: shards.Census,
		deliver: func(batch []entry) {
			r.catchUpOnce()
			r.tell(func() { r.receive(batch) })
		},
	}
	m.readers = append(m.readers, r)
	r.ask(r.subscribe)
	return r
}

// catchUpOnce holds the first delivery back until the member has read the control log to its end.
func (r *reader) catchUpOnce() {
	if !r.shards.Shared && !r.caughtUp {
		r.caughtUp, r.down.busyUntil = true, max(r.down.busyUntil, r.member.fromLog.busyUntil)
	}
}

// ask runs at the broker, unless the subscription has ended there first.
func (r *reader) ask(request func()) {
	if r.closing || r.lost {
		return
	}
	r.up.send(r.member.world, func() {
		if !r.ended {
			request()
		}
	})
}

// tell runs at the member, unless the reader is closing by then.
func (r *reader) tell(news func()) {
	r.down.send(r.member.world, func() {
		r.member.do(func() {
			if !r.closing && !r.finished {
				news()
			}
		})
	})
}

func (r *reader) subscribe() {
	q := r.member.broker.queues[r.name]
	switch {
	case q == nil:
		r.end(backend.ErrGone, 0)
		return
	case r.shards.Shared:
		q.ordinary = append(q.ordinary, &r.subscription)
	default:
		q.line = append(q.line, &r.subscription)
	}
	r.queue = q
	r.member.trace("%s subscribes to %s for %s (in line: %d)", r.member.name, r.name, r.shards.ID, len(q.line))
	r.tell(r.sink.Subscribed)
	q.dispatch()
}

func (r *reader) receive(batch []entry) {
	var messages []entry
	reached := false
	for _, e := range batch {
		if e.mark == "" {
			messages = append(messages, e)
		} else {
			r.Ack([]uint64{e.offset})
			reached = reached || e.mark == r.search
		}
	}
	r.sink.deliver(messages)
	if reached {
		r.search = ""
		r.sink.ReachedEnd()
	}
}

func (r *reader) Ack(ids []uint64) {
	ids = slices.Clone(ids)
	r.ask(func() { r.queue.ack(&r.subscription, ids...) })
}

func (r *reader) Reject(id uint64) { r.Ack([]uint64{id}) }

func (r *reader) Fresh() bool { return !r.lost }

func (r *reader) savePosition() {
	if r.shards.Streamed() {
		r.ask(func() { r.queue.forgetAcked(&r.subscription) })
	}
}

func (r *reader) FindEnd() {
	if r.shards.Streamed() || r.shards.External {
		began := r.member.elapsed
		r.ask(func() { r.awaitEnd(began, math.MaxUint64) })
		return
	}
	r.search = r.member.newName("mark")
	r.sendMarks(r.search)
}

// sendMarks repeats, since a mark can be eaten or go to another reader.
func (r *reader) sendMarks(search string) {
	if r.search != search || r.closing || r.finished {
		return
	}
	r.ask(func() {
		eaten := r.member.mishap(0.2)
		if !eaten && r.queue.ready(r.queue.appended) == 0 {
			r.queue.append(entry{mark: search})
		}
	})
	r.member.after(second, func() { r.sendMarks(search) })
}

// awaitEnd stands for the offsets and counts that show the end where no mark may be sent.
func (r *reader) awaitEnd(began time.Duration, end uint64) {
	q, w := r.queue, r.member.world
	if r.ended {
		return
	}
	if q.active() == &r.subscription && (len(q.ordinary) == 0 || w.elapsed-began > bypassPatience) {
		end = min(end, q.appended)
		if q.ready(end) == 0 {
			// Bindings go on filling the real queue, so a pump takes nothing past the end.
			_, pooled := r.sink.(*poolSink)
			r.subscription.paused = r.shards.RealQueue && !pooled
			r.tell(r.sink.ReachedEnd)
			return
		}
	}
	w.after(endPoll, func() { r.awaitEnd(began, end) })
}

// stoppingReader is a backend.Stopper, as the readers of inlets and real queues are.
type stoppingReader struct{ *reader }

// Stop cancels the consumer, which keeps its fence and its unacked messages.
func (r stoppingReader) Stop() {
	r.ask(func() {
		r.subscription.paused, r.subscription.cancelled = true, true
		r.tell(r.sink.ReachedEnd)
	})
	r.member.after(backend.StopTime, func() {
		r.ask(func() { r.subscription.cancelled = r.shards.Shared })
	})
}

func (r *reader) Close(firstUnseen uint64) {
	r.ask(func() {
		r.queue.forgetAcked(&r.subscription)
		r.end(nil, firstUnseen)
	})
	r.closing = true
}

// lose breaks the reader's connection. The broker learns of it a little later.
func (r *reader) lose() {
	r.lost = true
	r.member.world.after(r.member.upTo(10*ms), func() { r.end(errLost, math.MaxUint64) })
}

// end is the broker dropping the subscription.
func (r *reader) end(cause error, firstUnseen uint64) {
	m := r.member
	if r.ended {
		return
	}
	r.ended = true
	m.trace("%s leaves %s (error: %v)", m.name, r.name, cause)
	if r.queue != nil {
		r.queue.leave(&r.subscription, firstUnseen)
	}
	r.down.send(m.world, func() {
		m.do(func() {
			r.finished = true
			m.readers = slices.DeleteFunc(m.readers, func(other *reader) bool { return other == r })
			r.sink.closed(cause)
		})
	})
}
