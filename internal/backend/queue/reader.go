package queue

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// ackGrace is how long a fenced queue gets to apply the last acks.
	ackGrace = 500 * time.Millisecond
	ackPoll  = 5 * time.Millisecond
)

var (
	errReleased  = errors.New("the reader was asked to close")
	errCancelled = errors.New("the broker cancelled the reader")
)

// reader is one subscription. Its own goroutine makes all requests to the
// broker; deliveries come from the connection's goroutine.
type reader struct {
	source *source
	// link is set before the reader's own goroutine starts. Other goroutines use conn.
	link  *link
	conn  atomic.Pointer[amqpconn.Conn]
	shard int
	queue string
	// frontName is "" unless the shards have front queues.
	frontName string
	history   *history
	// life ends when the reader can do nothing more, not even close in order.
	life    context.Context
	endLife context.CancelCauseFunc
	// These are from the last backend.Demand.
	standby, ownerWaits atomic.Bool
	// ctx ends when the reader should; its cause says why.
	ctx  context.Context
	stop context.CancelCauseFunc
	wake wait.Signal
	// spent says that only shed messages are unsettled.
	spent wait.Signal

	// telling keeps the sink's calls apart.
	telling    sync.Mutex
	sink       backend.Sink
	subscribed bool

	// These belong to the connection's goroutine.
	batch   []backend.Delivery
	marks   []uint64
	reached bool
	// handing keeps batches in order, since the reader's own goroutine hands over the returns. It comes before mu.
	handing sync.Mutex

	mu        sync.Mutex
	channel   *amqpconn.Channel
	window    window
	ahead     readAhead
	returns   returns
	settles   []wire.Settle
	settledAt time.Time
	// refills says that the broker answers the last acks with deliveries, if it has any.
	refills bool
	search  search
	// flagged says that the reader has had a message that an earlier one had too.
	flagged bool
	// shed counts the deliveries that were read and forgotten.
	shed int
	// withheld is not nil while acks must wait, so that they bring no more deliveries.
	withheld []wire.Settle
	// cancelDue keeps them waiting until the consumer is cancelled.
	cancelDue bool
	// awaitsFront says that the shard is not read until some of the front queue's messages are settled.
	awaitsFront bool

	// These belong to the reader's own goroutine.
	consuming bool
	census    *amqpconn.Channel
	front     frontState
	retry     resizeRetry
}

func newReader(s *source, shard int, h *history, sink backend.Sink) *reader {
	r := &reader{
		source: s, shard: shard, queue: s.shards.Names[shard], history: h, front: frontUnread,
		sink: sink, wake: wait.NewSignal(), spent: wait.NewSignal(),
	}
	if s.shards.Fronts != nil {
		r.frontName = s.shards.Fronts[shard]
	}
	r.life, r.endLife = context.WithCancelCause(s.ctx)
	r.ctx, r.stop = context.WithCancelCause(r.life)
	return r
}

func (r *reader) Ack(ids []uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.send(r.window.ack(r.settles[:0], ids))
}

func (r *reader) Reject(id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.send(r.window.reject(r.settles[:0], id))
}

func (r *reader) send(settles []wire.Settle) {
	r.settles = settles
	if r.withheld != nil {
		r.withheld = append(r.withheld, settles...)
	} else if len(settles) > 0 && r.ctx.Err() == nil {
		r.settle(settles)
	}
}

// settle sends acks, and gives the broker the room that they have made. It needs the lock.
func (r *reader) settle(settles []wire.Settle) {
	if len(settles) > 0 {
		r.settledAt, r.refills = time.Now(), r.window.freed > 0 && !r.ahead.method.usesCredit()
		r.channel.Settle(settles)
	}
	r.ahead.credit += r.window.takeFreed()
	r.noteSettled()
	r.reviewWindow()
}

// withholdAcks keeps acks from bringing more deliveries, until the result is called.
func (r *reader) withholdAcks() (release func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.withheld = append([]wire.Settle{}, r.withheld...)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.cancelDue {
			return
		}
		withheld := r.withheld
		r.withheld = nil
		r.settle(withheld)
	}
}

func (r *reader) Fresh() bool {
	conn := r.conn.Load()
	return r.ctx.Err() == nil && (conn == nil || conn.Fresh())
}

// Close ignores which deliveries apps have seen, since the broker flags all that it takes back as redelivered.
func (r *reader) Close(uint64) { r.stop(errReleased) }

// hold subscribes, and returns when the reader has ended. It returns errReleased after a clean end.
func (r *reader) hold() error {
	if err := context.Cause(r.ctx); err != nil {
		return err
	}
	if r.source.shards.Fenced {
		return r.readFenced()
	}
	return r.read()
}

func (r *reader) read() error {
	channel, err := r.link.conn.Open(amqpconn.Handler{
		Deliver: r.received, Credited: r.credited, BatchEnd: r.handOver, Cancel: func() { r.stop(errCancelled) }, Closed: r.stop,
	})
	if err != nil {
		return err
	}
	r.mu.Lock()
	r.channel = channel
	r.mu.Unlock()
	if err := r.start(); err != nil {
		r.stop(err)
	}
	r.tell(nil)
	if r.source.shards.Census != "" {
		r.joinCensus()
	}
	if err := r.awaitPredecessor(); err != nil {
		r.stop(err)
	}
	r.work()
	r.leaveCensus()
	defer r.freeCharges()
	return r.release()
}

func (r *reader) start() error {
	if r.source.shards.Fronts != nil {
		if err := r.readFront(); err != nil || r.ctx.Err() != nil {
			return err
		}
	}
	return r.subscribe()
}

// work resizes the window and answers FindEnd, until the reader ends.
func (r *reader) work() {
	m := marker{reader: r}
	defer m.report("")
	var poll <-chan time.Time
	// A standby may have used up the signal of a FindEnd.
	r.wake.Raise()
	for {
		select {
		case <-r.ctx.Done():
			return
		case <-r.wake:
		case <-poll:
		case m.failure = <-m.pending:
			m.pending = nil
		}
		poll = nil
		if err := cmp.Or(r.gatherReturns(), r.adjustWindow()); err != nil {
			r.stop(err)
		} else if m.step() {
			poll = time.After(markPoll)
		}
	}
}

// freeCharges gives the account back what the reader itself has taken from it.
func (r *reader) freeCharges() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropReturns()
	r.expect(0)
}

// joinCensus counts the reader among the sidecars' own. If that fails, it passes
// for a consumer that bypasses them, which only delays a take-over.
func (r *reader) joinCensus() {
	channel, err := r.link.conn.Open(amqpconn.Handler{})
	if err != nil {
		return
	}
	r.census = channel
	channel.Cast(&wire.QueueDeclare{Queue: r.source.shards.Census, Durable: true, AutoDelete: true, Arguments: classicQueue()})
	channel.Cast(&wire.BasicConsume{Queue: r.source.shards.Census, NoAck: true})
}

// leaveCensus must come before the reader stops consuming. Otherwise a consumer
// that bypasses the sidecars would pass for this one, and lose its queue.
func (r *reader) leaveCensus() {
	if r.census != nil {
		// A channel that has failed has no consumer either.
		_ = r.census.Close()
		r.census = nil
	}
}

func classicQueue() wire.Table {
	return wire.Table{}.Append("x-queue-type", wire.String(string(routing.Classic)))
}

// release closes the channel. A step that fails ends the channel too, so Close
// reports it.
func (r *reader) release() error {
	reason := context.Cause(r.ctx)
	if errors.Is(reason, errCancelled) {
		// This fails when the reason is that the queue was deleted.
		_, _ = count(r.channel, r.queue)
	} else {
		if r.isCancelDue() {
			// It sends the acks that were withheld.
			_ = r.cancel()
		}
		mayRepeat := r.copyToFront()
		r.flushAcks()
		// A note would clear the flags of both a message and its copy.
		if leaver, ok := r.sink.(backend.Leaver); ok && !mayRepeat && errors.Is(reason, errReleased) && r.queueAnswers() && r.life.Err() == nil {
			leaver.Leaving(r.foundNoFlags())
		}
	}
	if err := r.channel.Close(); err != nil {
		return err
	}
	return reason
}

// flushAcks waits for the acks to reach the queue. It does not cancel the reader:
// that promotes a standby past the unacked messages, and reorders those in flight.
func (r *reader) flushAcks() {
	r.mu.Lock()
	settledAt, refills := r.settledAt, r.refills
	r.mu.Unlock()
	switch {
	case settledAt.IsZero():
	case r.source.shards.Fenced, r.source.shards.External:
		// The second consumer of FlushAcks would get messages here, and return them out of order.
		// A window that has filled again proves that the acks arrived. Without that, we can only wait.
		for (!refills || !r.windowIsFull()) && time.Since(settledAt) < ackGrace {
			if !wait.Sleep(r.life, ackPoll) {
				return
			}
		}
	case r.source.shards.Backend == routing.Quorum:
		_ = r.channel.FlushAcks(r.queue)
	}
}

// queueAnswers makes a round trip behind the acks. A quorum queue that has lost its
// leader, and with it perhaps the last acks, shows no consumer.
func (r *reader) queueAnswers() bool {
	r.mu.Lock()
	settled := !r.settledAt.IsZero()
	r.mu.Unlock()
	if !settled {
		return r.channel.Err() == nil
	}
	shown, err := count(r.channel, r.queue)
	return err == nil && (shown.Consumers > 0 || !r.consuming)
}

// foundNoFlags goes by the order of a queue: what it delivers again comes before what is new.
func (r *reader) foundNoFlags() bool {
	if r.consuming && r.receivedSoFar() == 0 {
		r.awaitQuiet(briefQuiet, anyCount)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.search.received > 0 && !r.flagged
}

func (r *reader) unsettled() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.window.Len()
}

// windowIsFull reports whether the broker has sent all that it may, so that nothing is on its way.
func (r *reader) windowIsFull() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ahead.credit <= 0
}

// tell calls the sink, after Subscribed if that is still due. A reader that is
// ending says nothing but Closed.
func (r *reader) tell(news func(backend.Sink)) {
	r.telling.Lock()
	defer r.telling.Unlock()
	if !r.subscribed && r.ctx.Err() == nil {
		r.subscribed = true
		r.sink.Subscribed()
	}
	if news != nil && r.ctx.Err() == nil {
		news(r.sink)
	}
}

func (r *reader) received(tag uint64, redelivered bool, m wire.Message) {
	nonce, isMark := markNonce(&m)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.window.Add(tag)
	r.search.received++
	own := r.channel.Consumer() != frontTag
	if own {
		r.noteArrival(tag, m.Size())
	}
	if own && !isMark {
		taken := r.gather(backend.Delivery{Message: m, ID: tag, Redelivered: redelivered})
		if taken {
			return
		}
	}
	if own && !redelivered && !r.returns.awaited {
		r.batch = r.takeReturns(r.batch)
	}
	r.flagged = r.flagged || redelivered || r.frontName != "" && m.Exchange == r.frontName
	if isMark {
		r.marks = append(r.marks, tag)
		// A mark that another reader has handed back may come while older returns are still gathered or queued.
		r.reached = !redelivered && r.shed == 0 && r.search.arrived(nonce) || r.reached
		return
	}
	passesOn, mayCopy := !r.search.sealed && r.ctx.Err() == nil, r.source.shards.Fronts != nil
	if !passesOn && !mayCopy {
		r.search.beyond++
		return
	}
	kept := r.keepOrShed(m.Size())
	if !kept {
		return
	}
	copied := mayCopy && m.Exchange == r.frontName
	if mayCopy {
		r.window.keep(tag, m)
	}
	if passesOn {
		// The broker flags all that it takes back from a reader, and so do we.
		r.batch = append(r.batch, backend.Delivery{Message: m, ID: tag, Redelivered: redelivered || copied, Copied: copied})
	}
}

func (r *reader) handOver() {
	// The review comes last, when the sink has charged the account.
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.reviewWindow()
	}()
	if len(r.batch)+len(r.marks) == 0 {
		return
	}
	r.handing.Lock()
	defer r.handing.Unlock()
	r.Ack(r.marks)
	r.tell(func(sink backend.Sink) { sink.Deliver(r.batch) })
	if r.reached {
		r.tell(backend.Sink.ReachedEnd)
		r.wake.Raise()
	}
	clear(r.batch)
	r.batch, r.marks, r.reached = r.batch[:0], r.marks[:0], false
}

func count(channel *amqpconn.Channel, queue string) (rabbit.Queue, error) {
	var reply wire.QueueDeclareOK
	err := channel.Call(&wire.QueueDeclare{Queue: queue, Passive: true}, &reply)
	return rabbit.Queue{Name: reply.Queue, Messages: int(reply.Messages), Consumers: int(reply.Consumers)}, err
}
