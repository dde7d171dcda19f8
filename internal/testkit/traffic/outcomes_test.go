package traffic

import (
	"encoding/json"
	"slices"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestCheckerJudgesOutcomes(t *testing.T) {
	m := []Message{{Key: "a", Seq: 0}, {Key: "a", Seq: 1}}
	// A digit finishes that message. The letters reject message 1, read its dead letter, and bring it back.
	for steps, want := range map[string][]Rule{
		"01": nil, "010": nil, "0rdb": nil, "0rrdbdb": nil,
		"10": {FinishOrder}, "r0db": {FinishOrder}, "0": {Finished},
		"0rb": {DeadLetters}, "01d": {DeadLetters}, "01b": {DeadLetters}, "0rd": {Retried},
	} {
		var h History
		h.addPublisher()
		for _, message := range m {
			h.sent(message)
			h.answered(0, message.Seq, true)
			h.delivered(h.addConsumer(), message, false)
		}
		for _, step := range steps {
			switch step {
			case 'r':
				h.finished(m[1], true)
			case 'd':
				body, _ := json.Marshal(m[1])
				h.DeadLetter(body)
			case 'b':
				h.cameBack(m[1])
			default:
				h.finished(m[step-'0'], false)
			}
		}
		var spy spyT
		h.CheckOutcomes(&spy)
		if got := rulesOf(h.judgeOutcomes()); !slices.Equal(got, want) || spy.failed != (want != nil) {
			t.Errorf("%s breaks %v, want %v; the check failed: %t", steps, got, want, spy.failed)
		}
	}
}

// A plain queue delivers in order, and still lets async handlers of one key overtake each other.
func TestAsyncHandlersOfAPlainQueueFinishOutOfOrder(t *testing.T) {
	connection := plainQueue(t, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "retry"})
	rig.DeclareQueue(t, connection, "retry", amqp.Table{"x-message-ttl": int32(1), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"})
	var h History
	retried := make(chan struct{})
	consumer := h.Consume(t, connection, ConsumerOptions{Queue: "q", Async: true, Decide: func(d Delivery) Verdict {
		switch {
		case d.Retry:
			h.DeadLetter(d.Body)
			close(retried)
		case d.Seq == 0:
			<-retried
		default:
			return Reject
		}
		return Ack
	}})
	h.NewPublisher(t, connection, PublisherOptions{Queue: "q", Keys: 1}).Publish(t, 2)
	rig.Eventually(t, "both messages are finished", func() bool { return len(h.Unfinished()) == 0 })
	consumer.Stop(t)
	h.Check(t)
	if got := rulesOf(h.judgeOutcomes()); !slices.Equal(got, []Rule{FinishOrder}) {
		t.Errorf("broken rules %v", got)
	}
}
