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
	// queueName is the one sharded name in a run.
	queueName = "orders"
)

// world is one run. All that happens in it is an event on one queue, and every
// choice comes from one generator, so nothing may depend on the order of a map.
type world struct {
	*rand.Rand
	elapsed time.Duration
	// skipped is how far the members' clocks have been put forward.
	skipped time.Duration
	events  events
	serial  int
	// stops ends the tasks when the run is over.
	stops []func()

	broker  broker
	log     controlLog
	judge   judge
	members []*member
	loans   []*loanLink
	// bypassers consume the real queue with no sidecar.
	bypassers []*subscription

	policy routing.Policy
	stuck  stuckOrders
	// exchangeType is that of the exchange, when the policy is for one.
	exchangeType string
	// inUse lets sidecars give the name its first layout.
	inUse      bool
	publishing bool
	// rough makes links slow, requests fail, gossip lossy, apps unreliable and end marks vanish.
	rough bool
	// onStep sees each request that changes something reach the broker, and may prevent it.
	onStep func(by *member) bool

	violation  *violation
	transcript []string
	tracing    bool
}

// simulate runs a scenario in a new world.
func simulate(seed uint64, tracing bool, scenario func(*world)) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), tracing: tracing, inUse: true, publishing: true}
	w.broker = broker{world: w, queues: map[string]*queue{}}
	w.log = newControlLog(w)
	w.judge = newJudge(w)
	w.policy = routing.Policy{
		Kind: routing.KindQueue, Backend: pick(w, routing.Classic, routing.Stream), Shards: 2 + w.IntN(4),
		Key: pick(w, byOrder, byBuyer), Prefetch: pick(w, 3, 20),
		Order: pick(w, routing.OrderKey, routing.OrderKey, routing.OrderStrict), RetryDelay: pick(w, 0, 100*ms),
	}
	scenario(w)
	for _, stop := range w.stops {
		stop()
	}
	return w
}

func (w *world) now() time.Time { return time.Unix(1e9, int64(w.elapsed+w.skipped)) }

func (w *world) chance(p float64) bool { return w.Float64() < p }

func (w *world) upTo(limit time.Duration) time.Duration { return time.Duration(w.Int64N(int64(limit))) }

// mishap is a chance that exists only while the world is rough.
func (w *world) mishap(p float64) bool { return w.rough && w.chance(p) }

func pick[T any](w *world, options ...T) T { return options[w.IntN(len(options))] }

func (w *world) newName(prefix string) string {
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
		w.violation = violated(broken, format, arguments...)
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
	if w.mishap(0.03) {
		delay = w.upTo(600 * ms)
	}
	l.busyUntil = max(l.busyUntil, w.elapsed+delay)
	w.after(l.busyUntil-w.elapsed, arrive)
}

// stall holds back what is sent from now on, as a node that is busy or far away would.
func (l *link) stall(w *world, span time.Duration) { l.busyUntil = max(l.busyUntil, w.elapsed+span) }
