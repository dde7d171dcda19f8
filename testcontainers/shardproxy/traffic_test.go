package shardproxy_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const keys = 40

type lane struct {
	queue string
	key   int64
}

// traffic publishes in rounds, one message for each queue and key, and holds
// the consumers to every round of each key, in order.
type traffic struct {
	channel   *amqp.Channel
	confirmed atomic.Int64

	mu       sync.Mutex
	next     map[lane]int64
	repeated int
	faults   []string
}

func dial(t *testing.T, url string) *amqp.Channel {
	t.Helper()
	connection, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = connection.Close() })
	channel, err := connection.Channel()
	require.NoError(t, err)
	return channel
}

func newTraffic(t *testing.T, url string) *traffic {
	channel := dial(t, url)
	require.NoError(t, channel.Confirm(false))
	for _, queue := range backends {
		_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}
	return &traffic{channel: channel, next: map[lane]int64{}}
}

func (tr *traffic) publish(t *testing.T) (stop func()) {
	var publishing sync.WaitGroup
	done := make(chan struct{})
	publishing.Go(func() {
		for pace := time.Tick(tick); assert.NoError(t, tr.publishRound()); {
			select {
			case <-done:
				return
			case <-pace:
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		publishing.Wait()
	})
	t.Cleanup(stop)
	return stop
}

func (tr *traffic) publishRound() error {
	round := tr.confirmed.Load()
	var confirms []*amqp.DeferredConfirmation
	for _, queue := range backends {
		for key := range int64(keys) {
			confirm, err := tr.channel.PublishWithDeferredConfirm("", queue, false, false,
				amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: amqp.Table{"key": key, "round": round}})
			if err != nil {
				return err
			}
			confirms = append(confirms, confirm)
		}
	}
	for _, confirm := range confirms {
		if !confirm.Wait() {
			return fmt.Errorf("a publish of round %d was not confirmed", round)
		}
	}
	tr.confirmed.Add(1)
	return nil
}

func (tr *traffic) consume(t *testing.T, url string) {
	channel := dial(t, url)
	require.NoError(t, channel.Qos(20, 0, false))
	for _, queue := range backends {
		deliveries, err := channel.Consume(queue, "", false, false, false, false, nil)
		require.NoError(t, err)
		go func() {
			for delivery := range deliveries {
				tr.record(delivery)
				// This fails once the sidecar is gone, and the message comes again.
				_ = delivery.Ack(false)
			}
		}()
	}
}

func (tr *traffic) record(delivery amqp.Delivery) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	in, round := lane{delivery.RoutingKey, delivery.Headers["key"].(int64)}, delivery.Headers["round"].(int64)
	switch next := tr.next[in]; {
	case round == next:
		tr.next[in]++
	case round < next && delivery.Redelivered:
		tr.repeated++
	default:
		tr.faults = append(tr.faults, fmt.Sprintf("%v: round %d came unflagged or early; %d was due", in, round, next))
		tr.next[in] = max(next, round+1)
	}
}

// awaitConfirmed waits for the delivery of all that has been confirmed so far.
func (tr *traffic) awaitConfirmed(t *testing.T) {
	t.Helper()
	rounds := tr.confirmed.Load()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		require.Len(t, tr.next, len(backends)*keys)
		for in, next := range tr.next {
			require.GreaterOrEqual(t, next, rounds, "%v", in)
		}
	}, patience, tick)
}

func (tr *traffic) repeats() int {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.repeated
}

func (tr *traffic) check(t *testing.T) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	require.Empty(t, tr.faults)
	t.Logf("%d messages in order, %d flagged repeats", tr.confirmed.Load()*int64(len(backends)*keys), tr.repeated)
}
