package queue

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// resizeMethod is how a reader changes its window. A consumer's prefetch cannot be changed,
// and closing the channel would hand back all that is unsettled. But a channel keeps the
// messages of a consumer that it cancels, so another consumer can take over from there.
type resizeMethod uint8

const (
	// fixed keeps the generation's prefetch.
	fixed resizeMethod = iota
	// byCredit is for RabbitMQ 3, which lets a client grant deliveries one by one.
	byCredit
	// byTopUp is byCredit for a quorum queue's single active consumer, since credit would move
	// a standby to the front of the line. It has a prefetch, to which each ack cuts its credit.
	byTopUp
	// byPriority is for a single active consumer. Its successor has a higher priority
	// than any standby, so that the broker promotes none of those.
	byPriority
	// byReplacing is for a queue that has no standbys.
	byReplacing
	// byRejoining is byReplacing under the same tag, which a quorum queue takes for the same
	// consumer. It would not hand on a cancelled one's messages when that one's node is lost.
	byRejoining
)

func (m resizeMethod) usesCredit() bool { return m == byCredit || m == byTopUp }

const (
	// Up to these windows a reader starts with the whole of it, where steps would not reach it exactly.
	smallWindow, smallSharedWindow = 16, 256
	// lateDelivery is how long a quorum queue's delivery may take to reach its channel.
	lateDelivery = time.Second
	// arrivalPatience ends the wait for counted messages, which others may have taken.
	arrivalPatience = 250 * time.Millisecond
	arrivalPoll     = time.Millisecond

	firstResizeRetry, lastResizeRetry = 20 * time.Millisecond, 5 * time.Second
)

// resizeRetry spaces out the tries at a resize that has to wait for a full window.
type resizeRetry struct {
	pause time.Duration
	at    time.Time
}

// mayBeQuorum allows for an internal inlet, whose type is not the app's queue's.
func (r *reader) mayBeQuorum() bool {
	s := &r.source.shards
	return s.Quorum || s.External && routing.IsReserved(r.queue)
}

func (r *reader) chooseMethod() resizeMethod {
	s, version := &r.source.shards, r.link.conn.Version
	switch {
	case version.Major == 3 && s.Quorum && !s.Fenced && !s.Shared:
		return byTopUp
	case version.Major == 3:
		return byCredit
	case (s.Fenced || s.Shared) && s.Quorum && !r.source.notQuorum.Load():
		return byRejoining
	case s.Fenced || s.Shared:
		return byReplacing
	case version.AtLeast(4, 3) || version.Major == 4 && r.source.isUpgraded(r.ctx):
		return byPriority
	}
	return fixed
}

// isUpgraded reports whether the cluster has no node of RabbitMQ 3 left, whose queues would promote
// a standby. The exchange type is behind a feature flag that only such a cluster can enable.
func (b *Backend) isUpgraded(ctx context.Context) bool {
	b.upgraded.Lock()
	defer b.upgraded.Unlock()
	if b.upgraded.answer == nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rabbit.DialTimeout)
		defer cancel()
		has, err := b.Topology.HasExchangeType(ctx, "x-local-random")
		if err != nil && !wire.HasCode(err, wire.PreconditionFailed) {
			return false
		}
		b.upgraded.answer = &has
	}
	return *b.upgraded.answer
}

// subscribe starts the reader's first consumer.
func (r *reader) subscribe() error {
	s, method := &r.source.shards, r.chooseMethod()
	width, long := 1, r.history.longReturns.Swap(nil)
	if method == fixed || s.Prefetch <= smallWindow || s.Shared && s.Prefetch <= smallSharedWindow || r.mayBeQuorum() && r.source.hasOlderPeers() {
		width = s.Prefetch
	}
	r.mu.Lock()
	r.ahead.method = method
	r.returns.awaited = r.predecessorPatience() > 0
	// A standby may wait for long, and should not start with so wide a window.
	if long != nil && r.link.pauser != nil && s.Fenced {
		width, r.returns.expected = max(long.count, s.Prefetch), long
	}
	r.mu.Unlock()
	return r.consume(width)
}

// consume starts a consumer, to which the broker may send so many messages.
func (r *reader) consume(messages int) error {
	r.consuming = true
	arguments := readerArguments(r.source.shards.Quorum && !r.source.notQuorum.Load())
	r.mu.Lock()
	a := &r.ahead
	if a.method == byRejoining && a.serial > 0 {
		a.prefetch, a.credit = max(1, a.prefetch-a.credit+messages), messages
	} else {
		a.serial++
		r.startOver(messages)
	}
	// A quorum queue takes messages back in the order of their consumers' tags.
	a.consumer = fmt.Sprintf("shardproxy-%09d", a.serial)
	prefetch := min(a.prefetch, math.MaxUint16)
	switch {
	case a.method == byCredit:
		// A quorum queue fails on any other credit to start with.
		credit := wire.Table{}.Append("credit", wire.Long(0)).Append("drain", wire.Bool(false))
		arguments = arguments.Append("x-credit", wire.Nested(credit))
	case a.method == byPriority && a.serial > 1:
		// The clock ranks it above a reader that the broker has demoted without telling it.
		a.priority = max(a.priority+1, time.Now().UnixMilli())
		arguments = arguments.Append("x-priority", wire.Long(a.priority))
	}
	request := &wire.BasicConsume{Queue: r.queue, Tag: a.consumer, Arguments: arguments}
	r.mu.Unlock()
	r.channel.Cast(&wire.BasicQos{PrefetchCount: uint16(prefetch)})
	err := r.channel.Call(request, wire.BasicConsumeOKID)
	if refusesTimeout(err) {
		r.source.notQuorum.Store(true)
	}
	if a.method == byCredit {
		r.channel.Credit(request.Tag, messages)
	}
	return err
}

// startOver counts the window from the next delivery on. It needs the lock.
func (r *reader) startOver(prefetch int) {
	a := &r.ahead
	if r.holdsOnlyOwn() {
		a.holders = 1
	}
	a.holders++
	a.prefetch, a.credit, a.granted, a.lap, a.busy = prefetch, prefetch, prefetch, 0, false
	r.window.ownFrom, r.window.freed = 0, 0
}

func (r *reader) cancelConsumer(tag string) error {
	return r.channel.Call(&wire.BasicCancel{Tag: tag}, wire.BasicCancelOKID)
}

// adjustWindow takes one step, if one is due.
func (r *reader) adjustWindow() error {
	r.mu.Lock()
	next, full, short := r.nextResize(), r.ahead.credit <= 0, !r.source.Account.HasRoom()
	r.mu.Unlock()
	if next == (resize{}) || r.ctx.Err() != nil || time.Now().Before(r.retry.at) && !full && !short {
		return nil
	}
	var done bool
	var err error
	if next.down > 0 {
		done, err = r.narrow(next.down, short)
	} else {
		done, err = r.widen(next.more, arrivalPatience)
	}
	if done {
		r.retry = resizeRetry{}
		r.wake.Raise()
		return err
	}
	r.retry.pause = min(max(2*r.retry.pause, firstResizeRetry), lastResizeRetry)
	r.retry.at = time.Now().Add(r.retry.pause)
	if full || short {
		// Every delivery and ack would wake the reader for another try.
		wait.Sleep(r.ctx, firstResizeRetry)
	}
	return err
}

// needsFullWindow reports whether a cancel must wait until nothing is on its way. A quorum
// queue takes back what is, counts a delivery of it, and lets later messages overtake it.
func (r *reader) needsFullWindow() bool {
	return !r.ahead.method.usesCredit() && (r.source.shards.Quorum || r.source.shards.External)
}

// widen does nothing unless the window is what holds the deliveries back.
func (r *reader) widen(more int, patience time.Duration) (done bool, err error) {
	release := func() {}
	if r.needsFullWindow() {
		release = r.withholdAcks()
		r.awaitFullWindow()
	}
	full := r.windowIsFull()
	shown, err := count(r.channel, r.queue)
	// A quorum queue with no leader shows no consumers, and a consume would bring down the connection.
	if err != nil || shown.Consumers == 0 || !full && (r.needsFullWindow() || shown.Messages == 0) || r.ctx.Err() != nil {
		release()
		return false, err
	}
	r.mu.Lock()
	r.expect(min(more, shown.Messages))
	r.mu.Unlock()
	err = r.replaceConsumer(more)
	release()
	r.awaitExpected(patience)
	return true, err
}

// awaitFullWindow also returns when the queue has nothing more to send. Acks must be withheld.
func (r *reader) awaitFullWindow() {
	r.awaitQuiet(cancelPatience, func(shown rabbit.Queue) bool { return shown.Messages == 0 || r.windowIsFull() })
}

func (r *reader) awaitExpected(patience time.Duration) {
	for last, movedAt := 0, time.Now(); ; {
		r.mu.Lock()
		left := r.ahead.expected
		if left != last {
			last, movedAt = left, time.Now()
		}
		over := left == 0 || time.Since(movedAt) > patience || r.ctx.Err() != nil
		if over {
			r.expect(0)
		}
		r.mu.Unlock()
		if over {
			return
		}
		wait.Sleep(r.ctx, arrivalPoll)
	}
}

// replaceConsumer lets the broker send so many messages beyond those that it has sent.
func (r *reader) replaceConsumer(messages int) error {
	switch old := r.ahead.consumer; r.ahead.method {
	case byCredit, byTopUp:
		r.mu.Lock()
		defer r.mu.Unlock()
		r.startOver(messages)
		r.grant()
		return nil
	case byPriority:
		return cmp.Or(r.consume(messages), r.cancelConsumer(old))
	default:
		return cmp.Or(r.cancelConsumer(old), r.consume(messages))
	}
}

// narrow has the reader go down to a width as its messages are settled. With short, the memory has run out.
func (r *reader) narrow(width int, short bool) (done bool, err error) {
	if !r.needsFullWindow() {
		return true, r.replaceConsumer(max(1, width-r.unsettled()))
	}
	if shown, err := count(r.channel, r.queue); err != nil || shown.Consumers == 0 {
		return false, err
	}
	if r.ahead.method == byPriority {
		return r.narrowByPriority(width)
	}
	if r.link.pauser != nil {
		// The link's pauses hold the broker back, and the acks could not wait that long.
		return false, nil
	}
	release := r.withholdAcks()
	r.awaitFullWindow()
	// A quorum queue would let later messages overtake those that were on their way. Without that
	// danger, a few messages that come again are better than many that are shed for lack of memory.
	if !r.windowIsFull() && (!short || r.mayBeQuorum() && !r.source.shards.Shared) {
		release()
		return false, nil
	}
	if r.census != nil {
		r.leaveCensus()
		defer r.joinCensus()
	}
	err = r.cancelConsumer(r.ahead.consumer)
	release()
	return true, cmp.Or(err, r.resumeWithin(width))
}

// resumeWithin waits for the window to drain first. It cannot wait long, since no other reader can start meanwhile.
func (r *reader) resumeWithin(width int) error {
	least := 1
	if r.ahead.method == byRejoining {
		// That consumer would get a delivery for each ack, however far it is over its prefetch.
		least = 0
		_ = wait.Retry(r.ctx, wait.Backoff{First: ackPoll}, backend.StopTime, func() (bool, error) { return r.unsettled() > width, nil })
	}
	defer r.withholdAcks()()
	r.awaitQuiet(cancelPatience, anyCount)
	if r.ctx.Err() != nil {
		r.consuming = false
		return nil
	}
	return r.consume(max(least, width-r.unsettled()))
}

// narrowByPriority needs no full window: a quorum queue sends no more to its active consumer once
// one with a higher priority waits, and promotes that one when the messages have all been settled.
func (r *reader) narrowByPriority(width int) (done bool, err error) {
	old := r.ahead.consumer
	r.mu.Lock()
	allowed := !r.countsConsumers() || r.headroom() > 0
	r.mu.Unlock()
	if !allowed {
		return false, nil
	}
	if err := r.consume(max(1, width-r.unsettled())); err != nil {
		return true, err
	}
	promoted := func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.window.ownFrom > 0
	}
	// An app may hold a message for long, so the wait also ends when nothing can be on its way any more.
	for before := -1; !promoted() && before != r.receivedSoFar(); {
		before = r.receivedSoFar()
		err := wait.Retry(r.ctx, wait.Backoff{First: ackPoll}, lateDelivery, func() (bool, error) { return !promoted(), nil })
		if err != nil {
			return true, nil
		}
		if _, err := count(r.channel, r.queue); err != nil {
			return true, err
		}
	}
	return true, r.cancelConsumer(old)
}
