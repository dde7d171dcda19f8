package simulator

import (
	"errors"
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

var (
	errGone = backend.ErrGone
	errLost = errors.New("connection lost")
)

// search is the nonce in the marks of one FindEnd.
type search struct{ found bool }

// reader is a backend.Reader with both its ends: the sidecar's and the broker's.
type reader struct {
	*world
	sidecar      *sidecar
	subscription *consumerpool.Subscription
	name         string
	stream       bool
	key          routing.Key
	up, down     link

	// The sidecar's end. A lost reader is the only excuse for a repeat.
	closing, closed, lost bool
	search                *search

	// The broker's end.
	shard                       *shard
	ended, promoted, seekingEnd bool
	endOffset                   uint64
}

// ask runs at the broker, unless the subscription has ended there first.
func (r *reader) ask(request func()) {
	if r.closing || r.lost {
		return
	}
	r.up.send(r.world, func() {
		if !r.ended {
			request()
		}
	})
}

func (r *reader) tell(news func()) {
	r.down.send(r.world, func() {
		r.sidecar.do(func() {
			if !r.closing && !r.closed {
				news()
			}
		})
	})
}

func (r *reader) subscribe() {
	r.ask(func() {
		if r.shard = r.broker.shards[r.name]; r.shard == nil {
			r.end(errGone)
			return
		}
		r.shard.line = append(r.shard.line, r)
		r.trace("%s is number %d on %s", r.sidecar.name, len(r.shard.line), r.name)
		r.tell(r.subscription.Subscribed)
		r.shard.pump()
	})
}

func (r *reader) deliver(batch []entry) {
	r.subscription.Activated()
	reached := false
	for _, e := range batch {
		if e.mark != nil {
			r.Ack([]uint64{e.offset})
			reached = reached || e.mark == r.search && !e.mark.found
			continue
		}
		m := &consumerpool.Message{Key: uint64(routing.Hash(e.message.keyBy(r.key))) + 1}
		if m.ID, m.Redelivered = e.offset, e.redelivered; e.message.order == noKey {
			m.Key = 0
		}
		r.sidecar.read[m] = origin{e.message, r}
		r.parts.receive(r, m)
	}
	if reached {
		r.search.found = true
		r.subscription.ReachedEnd()
	}
}

func (r *reader) Ack(ids []uint64) {
	ids = slices.Clone(ids)
	r.ask(func() { r.shard.ack(ids) })
}

func (r *reader) Reject(id uint64) { r.Ack([]uint64{id}) }

func (r *reader) Fresh() bool { return !r.lost }

func (r *reader) savePosition() {
	r.ask(func() {
		if r.shard.active() == r {
			r.shard.forgetAcked()
		}
	})
}

func (r *reader) FindEnd() {
	if !r.stream {
		r.search = &search{}
		r.sendMarks(r.search)
		return
	}
	r.ask(func() {
		r.seekingEnd, r.endOffset = true, r.shard.appended
		r.shard.pump()
	})
}

// sendMarks repeats, since a mark can be eaten or go to another reader.
func (r *reader) sendMarks(s *search) {
	if s.found || r.closing || r.closed {
		return
	}
	r.ask(func() {
		if eaten := r.rough && r.chance(0.2); !eaten && !r.shard.hasReady() {
			r.shard.append(&entry{mark: s})
		}
	})
	r.sidecar.after(second, func() { r.sendMarks(s) })
}

func (r *reader) Close(firstUnseen uint64) {
	r.ask(func() {
		if r.stream && r.shard.active() == r {
			r.shard.forgetAcked()
			r.shard.leave(r, firstUnseen)
		}
		r.end(nil)
	})
	r.closing = true
}

// end is the broker dropping the subscription.
func (r *reader) end(cause error) {
	if r.ended {
		return
	}
	r.ended = true
	r.trace("%s leaves %s (error: %v)", r.sidecar.name, r.name, cause)
	if r.shard != nil {
		r.shard.leave(r, math.MaxUint64)
	}
	r.down.send(r.world, func() { r.sidecar.do(func() { r.finish(cause) }) })
}

func (r *reader) finish(cause error) {
	if !r.closed {
		r.closed = true
		r.sidecar.readers = slices.DeleteFunc(r.sidecar.readers, func(other *reader) bool { return other == r })
		r.subscription.Closed(cause != nil, r.now())
	}
}
