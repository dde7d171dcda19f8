package simulator

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

const (
	ms     = time.Millisecond
	second = time.Second
)

// world is one run. All that happens in it is an event on one queue, and every
// choice comes from one generator, so nothing may depend on the order of a map.
type world struct {
	*rand.Rand
	parts   parts
	elapsed time.Duration
	events  events
	serial  int

	broker   broker
	log      controlLog
	judge    judge
	sidecars []*sidecar

	order      routing.Order
	retryDelay time.Duration
	// rough makes gossip lossy and slow, apps unreliable, and marks vanish.
	rough      bool
	publishing bool
	// onStep sees each step of a layout change reach the broker, and may veto it.
	onStep func(by *sidecar) bool

	violation  *violation
	transcript []string
	tracing    bool
}

// violation is a broken promise.
type violation struct {
	promise promise
	detail  string
}

func newWorld(seed uint64, with parts) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), parts: with, publishing: true}
	w.broker = broker{world: w, shards: map[string]*shard{}}
	w.log = newControlLog(w)
	w.judge = newJudge(w)
	w.order = pick(w, routing.OrderKey, routing.OrderKey, routing.OrderStrict)
	w.retryDelay = pick(w, 0, 100*ms)
	return w
}

func (w *world) now() time.Time { return time.Unix(1e9, int64(w.elapsed)) }

func (w *world) chance(p float64) bool { return w.Float64() < p }

func (w *world) upTo(limit time.Duration) time.Duration { return time.Duration(w.Int64N(int64(limit))) }

func pick[T any](w *world, options ...T) T { return options[w.IntN(len(options))] }

func (w *world) name(prefix string) string {
	w.serial++
	return fmt.Sprint(prefix, w.serial)
}

func (w *world) trace(format string, arguments ...any) {
	if w.tracing {
		w.transcript = append(w.transcript, fmt.Sprintf("%9.3f ", w.elapsed.Seconds())+fmt.Sprintf(format, arguments...))
	}
}

// fail ends the run. Only the first violation counts.
func (w *world) fail(broken promise, format string, arguments ...any) {
	if w.violation == nil {
		w.violation = &violation{broken, fmt.Sprintf(format, arguments...)}
	}
}

func (w *world) after(delay time.Duration, run func()) {
	w.events.added++
	heap.Push(&w.events, &event{at: w.elapsed + delay, number: w.events.added, run: run})
}

func (w *world) runFor(span time.Duration) {
	end := w.elapsed + span
	for w.violation == nil && len(w.events.due) > 0 && w.events.due[0].at <= end {
		next := heap.Pop(&w.events).(*event)
		w.elapsed = next.at
		next.run()
	}
	w.elapsed = end
}

type event struct {
	at     time.Duration
	number int
	run    func()
}

type events struct {
	due   []*event
	added int
}

func (e *events) Len() int      { return len(e.due) }
func (e *events) Swap(i, j int) { e.due[i], e.due[j] = e.due[j], e.due[i] }
func (e *events) Push(x any)    { e.due = append(e.due, x.(*event)) }

func (e *events) Less(i, j int) bool {
	a, b := e.due[i], e.due[j]
	return a.at < b.at || a.at == b.at && a.number < b.number
}

func (e *events) Pop() any {
	last := e.due[len(e.due)-1]
	e.due = e.due[:len(e.due)-1]
	return last
}

// link is one direction of a connection: in order, mostly quick, now and then slow.
type link struct{ busyUntil time.Duration }

func (l *link) send(w *world, arrive func()) {
	delay := w.upTo(4 * ms)
	if w.rough && w.chance(0.03) {
		delay = w.upTo(600 * ms)
	}
	l.busyUntil = max(l.busyUntil, w.elapsed+delay)
	w.after(l.busyUntil-w.elapsed, arrive)
}
