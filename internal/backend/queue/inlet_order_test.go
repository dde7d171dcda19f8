package queue

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// A consumer that holds the oldest messages, with no fence, is all that the next reader can see of one whose node is lost.
func TestAReaderWaitsForWhatTheQueueKeepsForAnEarlierOne(t *testing.T) {
	t.Parallel()
	const kept, messages = 10, 60
	for _, ending := range []string{"its node is back", "it is counted for good"} {
		t.Run(ending, func(t *testing.T) {
			t.Parallel()
			b := plainBed(t, routing.Quorum, 100)
			b.fill(0, 0, messages, nil)
			lost := rig.Channel(t, b.vhost.Dial(t))
			rig.Check(t, "qos", lost.Qos(kept, 0, false))
			deliveries, err := lost.Consume("orders", "lost", false, false, false, false, nil)
			rig.Check(t, "consume", err)
			for range kept {
				rig.Receive(t, deliveries)
			}
			next := b.member()
			next.Source.(*source).keepsMessages = time.Hour
			if ending != "its node is back" {
				next.Source.(*source).keepsMessages = time.Second
				next.open(0).expect(span(kept, messages))
				return
			}
			reader := next.open(0)
			rig.Eventually(t, "a newer message has arrived", func() bool { return reader.Reader.(backend.Delayer).Delayed() > 0 })
			rig.Check(t, "close", lost.Close())
			reader.expect(span(0, messages))
			if h := reader.now(); !h.deliveries[kept-1].Redelivered || h.deliveries[kept].Redelivered {
				t.Error("only what the earlier reader had should be flagged")
			}
			reader.ackUpTo(messages)
			reader.release()
			b.expectBacklogs([]backend.Backlog{{}})
		})
	}
}

func TestAStoppedReaderHandsBackInOrderUnderTraffic(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Quorum, 4000)
	for sent, round := 0, 0; round < 3; round++ {
		first, stopping := sent, b.member().open(0)
		sent += 20
		b.fill(0, first, sent, nil)
		stopping.awaitDeliveries(20)
		stopping.Reader.(backend.Stopper).Stop()
		for len(stopping.now().ends) == 0 {
			b.fill(0, sent, sent+3, nil)
			sent += 3
		}
		r := stopping.Reader.(*reader)
		r.mu.Lock()
		if r.ahead.consumer == "" && r.ahead.credit > 0 {
			t.Error("the consumer was cancelled while a delivery could be on its way")
		}
		r.mu.Unlock()
		stopping.release()
		next := b.member().open(0)
		next.ackUpTo(sent - first)
		next.expect(span(first, sent))
		next.release()
	}
}

func TestReturnsThatDoNotFitAreSortedAfterAnotherReader(t *testing.T) {
	t.Parallel()
	const size, messages = 64 << 10, 40
	b := plainBed(t, routing.Quorum, 100)
	b.fill(0, 0, messages, make([]byte, size))
	b.takeAndReturn(messages)
	b.budget = budget.New(16 * size)
	if readers := b.member().drain(messages, func() { b.takeAndReturn(3) }); readers < 2 {
		t.Error("the first reader shed nothing")
	}
}
