package queue

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestEachPublishGetsItsOwnOutcome(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 1, 1000), nil)
		results, sending := &confirms{}, &sender{publisher: b.publisher}
		exchanges, want := []string{b.g.ShardName(0), "amq.fanout"}, []error{nil, backend.ErrUnroutable}
		for n := range 400 {
			rig.Check(t, "publish", sending.publish(t.Context(), exchanges[n%2], numbered(n/2, nil), results, uint64(n)))
		}
		b.publisher.Flush()
		for token, err := range results.await(t, 400) {
			if !errors.Is(err, want[token%2]) {
				t.Fatalf("message %d: %v", token, err)
			}
		}
		if used := b.budget.Used(); used != 0 {
			t.Errorf("%d bytes are still charged", used)
		}
		b.member().open(0).expect(span(0, 200))
	})
}

func TestFullQueueNacks(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := limitedBed(t, kind, wire.Table{}.
			Append("x-max-length", wire.Long(2)).Append("x-overflow", wire.String("reject-publish")))
		var err error
		accepted := -1
		rig.Eventually(t, "a refusal", func() bool {
			accepted++
			err = b.publisher.PublishAndWait(t.Context(), b.g.ShardName(0), numbered(0, nil))
			return err != nil
		})
		if held := b.count(0).Messages; !errors.Is(err, backend.ErrNacked) || held != accepted {
			t.Errorf("%v after %d confirms, with %d in the queue", err, accepted, held)
		}
	})
}

func TestBadPublishesFailAlone(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Quorum, 1, 1), nil)
	good := b.g.ShardName(0)
	var callers sync.WaitGroup
	for _, test := range []struct {
		exchange string
		message  *wire.Message
		want     error
	}{
		{good, numbered(0, nil), nil},
		{good, numbered(1, nil), nil},
		{"missing", numbered(0, nil), backend.ErrGone},
		{good, &wire.Message{RoutingKey: strings.Repeat("k", 256)}, ErrUnfit},
		{good, &wire.Message{Properties: make([]byte, 1<<20)}, ErrUnfit},
	} {
		callers.Go(func() {
			for range 40 {
				if err := b.publisher.PublishAndWait(t.Context(), test.exchange, test.message); !errors.Is(err, test.want) {
					t.Errorf("got %v, want %v", err, test.want)
				}
			}
		})
	}
	callers.Wait()
}

func TestWriterGoesOnAfterAMissingExchange(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Classic, 1, 1), nil)
	writer := b.backend.NewWriter(&b.g, nil)
	write := func() error {
		result := make(outcome, 1)
		if err := writer.Write(t.Context(), 0, numbered(0, nil), nil, result, 0); err != nil {
			return err
		}
		writer.Flush()
		return <-result
	}
	rig.Check(t, "delete", b.backend.Cut(t.Context(), &b.g))
	if err := write(); !errors.Is(err, backend.ErrGone) {
		t.Errorf("without the exchange: %v", err)
	}
	rig.Check(t, "declare", b.backend.Make(t.Context(), &b.g, nil))
	rig.Check(t, "write", write())
	writer.Close()
	if err := write(); !errors.Is(err, ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

func TestUnconfirmedMessagesHoldTheBudgetAndFailWithTheLink(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Classic, 1, 1), nil)
	dialer, relay := b.relayedDialer()
	small := budget.New(1)
	account := small.Account()
	publisher := NewPublisher(dialer, b.vhost.Name, account)
	defer publisher.Close()
	sending := &sender{publisher: publisher}
	exchange, large, results := b.g.ShardName(0), numbered(0, make([]byte, 1<<20)), &confirms{}

	account.Add(1 << 20)
	rig.Check(t, "publish on an account that others have filled", publisher.PublishAndWait(t.Context(), exchange, large))
	account.Add(-1 << 20)

	relay.Silence()
	rig.Check(t, "publish", sending.publish(t.Context(), exchange, large, results, 1))
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := sending.publish(brief, exchange, large, results, 2); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("past the budget: %v", err)
	}
	relay.Cut()
	relay.Heal()
	if outcomes := results.await(t, 1); outcomes[1] == nil || small.Used() != 0 {
		t.Errorf("outcomes %v with %d bytes charged", outcomes, small.Used())
	}
	rig.Check(t, "publish on a new connection", publisher.PublishAndWait(t.Context(), exchange, large))

	relay.Silence()
	writer := (&Backend{Publisher: publisher}).NewWriter(&b.g, nil)
	rig.Check(t, "write", writer.Write(t.Context(), 0, large, nil, results, 3))
	writer.Close()
	if err := results.outcomes[3]; !errors.Is(err, ErrClosed) {
		t.Errorf("after the writer's Close: %v", err)
	}
	relay.Cut()
}

func TestReturnFailsEveryLookalikeInFlight(t *testing.T) {
	var l confirmTracker
	add := func(token uint64, body string) {
		l.add(newUnconfirmed("x", &wire.Message{Body: []byte(body)}, &confirms{}, token))
	}
	add(1, "same")
	add(2, "other")
	add(3, "same")
	l.noteReturn(&wire.Message{Exchange: "x", Body: []byte("same")})
	add(4, "same")
	l.confirm(wire.Settle{Method: wire.BasicAckID, Tag: 3})
	l.confirm(wire.Settle{Method: wire.BasicAckID, Tag: 4, Multiple: true})
	verdicts, _ := l.collect(nil)
	for _, v := range verdicts {
		if errors.Is(v.err, backend.ErrUnroutable) != (v.token%2 == 1) {
			t.Errorf("message %d: %v", v.token, v.err)
		}
	}
	if len(verdicts) != 4 || len(l.entries)+len(l.returns) > 0 {
		t.Errorf("%d verdicts left %+v", len(verdicts), l)
	}
}
