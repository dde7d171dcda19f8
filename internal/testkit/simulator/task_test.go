package simulator

import (
	"errors"
	"iter"
	"time"
)

var errNoAnswer = errors.New("the broker did not answer")

// request has the broker take a step for the member, who learns the outcome by the link
// back. One that fails may have had no effect, have had it already, or have it later.
func (m *member) request(back *link, step func() error, then func(error)) {
	m.toBroker.send(m.world, func() {
		if m.disconnected {
			return
		}
		err := errNoAnswer
		switch effect := m.IntN(5); {
		// A scenario that counts an operation's steps needs the operation to go through.
		case m.onStep != nil, !m.mishap(0.08):
			err = step()
		case effect < 2:
			_ = step()
		case effect == 2:
			m.world.after(m.upTo(second), func() { _ = step() })
		}
		back.send(m.world, func() { m.do(func() { then(err) }) })
	})
}

// asStep shows a request that changes something to the scenario, which may crash the member there.
func (m *member) asStep(change func() error) func() error {
	return func() error {
		if m.onStep != nil && !m.onStep(m) {
			return errNoAnswer
		}
		return change()
	}
}

// task stands for one of a member's goroutines. It is a coroutine, so its code reads
// from top to bottom, and the rest of the world moves only while it waits.
type task struct {
	*member
	yield  func(struct{}) bool
	resume func()
}

// runOver unwinds a task that is still waiting at the end of a run.
type runOver struct{}

func (m *member) spawn(body func(*task)) {
	t := &task{member: m}
	next, stop := iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			cause := recover()
			if cause != nil && cause != (runOver{}) {
				panic(cause)
			}
		}()
		t.yield = yield
		body(t)
	})
	t.resume = func() { next() }
	m.stops = append(m.stops, stop)
	m.after(0, t.resume)
}

// spawnOnce starts a task unless the last one that was started with this flag still runs.
func (m *member) spawnOnce(running *bool, body func(*task)) {
	if !*running {
		*running = true
		m.spawn(func(t *task) {
			body(t)
			*running = false
		})
	}
}

// repeat runs work again and again, with random pauses up to a limit.
func (m *member) repeat(limit time.Duration, work func(*task)) {
	m.spawn(func(t *task) {
		for {
			work(t)
			t.sleep(t.upTo(limit))
		}
	})
}

func (t *task) suspend() {
	resumed := t.yield(struct{}{})
	if !resumed {
		panic(runOver{})
	}
}

func (t *task) sleep(span time.Duration) {
	t.after(span, t.resume)
	t.suspend()
}

// await reports whether the condition came to hold within the limit.
func (t *task) await(limit time.Duration, holds func() bool) bool {
	for giveUpAt := t.elapsed + limit; !holds() && t.elapsed < giveUpAt; {
		t.sleep(20 * ms)
	}
	return holds()
}

// wait starts something that answers later, and returns the answer.
func (t *task) wait(start func(then func(error))) (err error) {
	start(func(answer error) {
		err = answer
		t.resume()
	})
	t.suspend()
	return err
}

// look runs read at the broker. Its results are of use only when there is no error.
func (t *task) look(read func()) error {
	return t.wait(func(then func(error)) {
		t.request(&t.fromBroker, func() error { read(); return nil }, then)
	})
}

// alter runs change at the broker.
func (t *task) alter(change func()) error {
	return t.wait(func(then func(error)) {
		t.request(&t.fromBroker, t.asStep(func() error { change(); return nil }), then)
	})
}
