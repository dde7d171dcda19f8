package traffic

import (
	"cmp"
	"crypto/rand"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// batchTimeout is how long a consumer waits for a batch of acks to fill.
const batchTimeout = 200 * time.Millisecond

// Verdict is what a consumer does with a delivery.
type Verdict int

// The verdicts.
const (
	Ack Verdict = iota
	Requeue
	Reject
	// Keep leaves the message unacked for good.
	Keep
)

// Delivery is a received message.
type Delivery struct {
	Message
	amqp.Delivery
	At time.Time
	// Retry says that an Async consumer got it back from a retry queue. It then has no place in the order.
	Retry bool
}

// ConsumerOptions shape a consumer.
type ConsumerOptions struct {
	Queue string
	// Prefetch defaults to 50. A negative value sets no limit.
	Prefetch  int
	AutoAck   bool
	Arguments amqp.Table
	// Work is how long each message takes. Messages are worked one at a time.
	Work time.Duration
	// Batch acks that many at once, or what there is after 200 ms. It does not
	// go with the verdict Keep.
	Batch int
	// Async works on each message in a goroutine of its own, as async frameworks do, and records
	// what CheckOutcomes needs. It does not go with Batch.
	Async bool
	// Paused starts the consumer as after Pause.
	Paused bool
	// Decide sees each delivery after the work. Without it, all are acked.
	Decide func(Delivery) Verdict
}

// Consumer consumes on a channel of its own.
type Consumer struct {
	Channel *amqp.Channel

	history *History
	options ConsumerOptions
	holder  *holder
	tag     string
	wake    chan struct{}
	// ended closes with the deliveries, and done after the last of the work.
	ended, done chan struct{}
	// handlers are the Async ones. They may outlast done.
	handlers sync.WaitGroup

	mu       sync.Mutex
	inbox    []Delivery
	paused   bool
	received int
	held     int
}

// Consume starts a consumer on connection. It declares nothing.
func (h *History) Consume(t T, connection *amqp.Connection, options ConsumerOptions) *Consumer {
	t.Helper()
	c, err := h.OpenConsumer(connection, options)
	if err != nil {
		t.Fatalf("consume %s: %v", options.Queue, err)
	}
	return c
}

// OpenConsumer is Consume for other goroutines, and for when failure is expected.
func (h *History) OpenConsumer(connection *amqp.Connection, options ConsumerOptions) (*Consumer, error) {
	channel, err := connection.Channel()
	if err != nil {
		return nil, err
	}
	if err := channel.Qos(max(0, cmp.Or(options.Prefetch, 50)), 0, false); err != nil {
		return nil, err
	}
	c := &Consumer{
		Channel: channel, history: h, options: options, holder: h.addConsumer(), tag: rand.Text(), paused: options.Paused,
		wake: make(chan struct{}, 1), ended: make(chan struct{}), done: make(chan struct{}),
	}
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	deliveries, err := channel.Consume(options.Queue, c.tag, options.AutoAck, false, false, false, options.Arguments)
	if err != nil {
		return nil, err
	}
	go func() { h.left(c.holder, <-closed != nil) }()
	go c.receive(deliveries)
	go c.work()
	return c, nil
}

// receive records each delivery on arrival, however slow the work is.
func (c *Consumer) receive(deliveries <-chan amqp.Delivery) {
	defer close(c.ended)
	for raw := range deliveries {
		delivery := Delivery{Message: parse(raw.Body), Delivery: raw, At: time.Now(), Retry: c.options.Async && raw.Headers["x-death"] != nil}
		if delivery.Retry {
			c.history.cameBack(delivery.Message)
		} else {
			c.history.delivered(c.holder, delivery.Message, raw.Redelivered)
		}
		if c.options.AutoAck {
			c.history.settled(c.holder, delivery.Message, true)
		}
		c.change(func() {
			c.inbox = append(c.inbox, delivery)
			c.received++
			c.held++
		})
	}
}

func (c *Consumer) change(apply func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	apply()
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *Consumer) take() (next Delivery, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ok = !c.paused && len(c.inbox) > 0; ok {
		next, c.inbox = c.inbox[0], c.inbox[1:]
	}
	return next, ok
}

func (c *Consumer) work() {
	defer close(c.done)
	var batch []Delivery
	var overdue <-chan time.Time
	for ending := false; !c.Channel.IsClosed(); {
		if delivery, ok := c.take(); ok {
			if c.options.Async {
				c.handlers.Go(func() { c.handle(delivery, nil) })
			} else if batch = c.handle(delivery, batch); len(batch) == 1 {
				overdue = time.After(batchTimeout)
			}
			continue
		}
		if ending {
			c.settle(batch, Ack)
			return
		}
		select {
		case <-c.wake:
		case <-c.ended:
			ending = true
		case <-overdue:
			c.settle(batch, Ack)
			batch = nil
		}
	}
}

// handle works on one delivery, and returns those that still wait for their ack.
func (c *Consumer) handle(delivery Delivery, batch []Delivery) []Delivery {
	time.Sleep(c.options.Work)
	verdict := Ack
	if c.options.Decide != nil {
		verdict = c.options.Decide(delivery)
	}
	switch verdict {
	case Ack:
		if batch = append(batch, delivery); len(batch) >= c.options.Batch {
			c.settle(batch, Ack)
			return nil
		}
	case Requeue, Reject:
		c.settle([]Delivery{delivery}, verdict)
	}
	return batch
}

// settle ignores errors: they mean that the channel has closed, which work sees.
func (c *Consumer) settle(batch []Delivery, verdict Verdict) {
	if len(batch) == 0 {
		return
	}
	defer c.change(func() { c.held -= len(batch) })
	if c.options.AutoAck {
		return
	}
	for _, delivery := range batch {
		if delivery.Retry {
			continue
		}
		if c.options.Async && verdict != Requeue {
			c.history.finished(delivery.Message, verdict == Reject)
		}
		c.history.settled(c.holder, delivery.Message, verdict == Ack)
	}
	if last := batch[len(batch)-1]; verdict == Ack {
		_ = last.Ack(len(batch) > 1)
	} else {
		_ = last.Reject(verdict == Requeue)
	}
}

// ID is the number by which faults name the consumer.
func (c *Consumer) ID() int { return c.holder.id }

// Pause stops the work, so that deliveries pile up unacked.
func (c *Consumer) Pause() { c.change(func() { c.paused = true }) }

// Resume ends a pause.
func (c *Consumer) Resume() { c.change(func() { c.paused = false }) }

// Received counts this consumer's deliveries.
func (c *Consumer) Received() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.received
}

// Held counts the deliveries that are not yet settled.
func (c *Consumer) Held() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.held
}

// Done closes once the consumer was cancelled or has lost its channel.
func (c *Consumer) Done() <-chan struct{} { return c.done }

// Disown stops counting the consumer as a holder. Call it before freezing or
// silencing its sidecar: the broker then drops it long before it can know.
func (c *Consumer) Disown() { c.history.left(c.holder, false) }

// Stop leaves cleanly: it cancels, finishes what it holds, and closes its channel.
func (c *Consumer) Stop(t T) {
	t.Helper()
	c.Resume()
	if err := c.Channel.Cancel(c.tag, false); err != nil {
		t.Fatalf("cancel a consumer: %v", err)
	}
	<-c.done
	c.handlers.Wait()
	c.Abandon()
}

// Abandon closes the channel with whatever is unacked.
func (c *Consumer) Abandon() {
	c.Disown()
	_ = c.Channel.Close()
}
