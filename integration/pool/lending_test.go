package pool_test

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

var worker = traffic.ConsumerOptions{Prefetch: 1, Work: 10 * time.Millisecond}

func (p *pool) with(settings string) *pool {
	p.policy = strings.Replace(p.policy, "{queue:", "{"+settings+", queue:", 1)
	return p
}

// send publishes one message for each key.
func (m *member) send(keys ...string) {
	m.pool.Helper()
	m.pool.NewPublisher(m.pool, m.app, traffic.PublisherOptions{Queue: queue, KeyOf: func(seq int) string { return keys[seq] }}).Publish(m.pool, len(keys))
}

func numbered(count int) (keys []string) {
	for i := range count {
		keys = append(keys, fmt.Sprint("other-", i))
	}
	return keys
}

func (p *pool) awaitAcked(count int) {
	p.Helper()
	p.Await(p, fmt.Sprint(count, " acks"), func(c traffic.Counts) bool { return c.Acked >= count })
}

func (p *pool) awaitHeld(consumer *traffic.Consumer, count int) {
	p.Helper()
	rig.Eventually(p, fmt.Sprint("a consumer holds ", count), func() bool { return consumer.Held() == count })
}

// loan is a queue of one shard. Its holder's consumer is stuck on the key "own", and a borrower's holds the key "lent".
type loan struct {
	*pool
	holder, borrower *member
	own, lent        *traffic.Consumer
}

func (p *pool) lend(holder, borrower settings) *loan {
	p.Helper()
	l := &loan{pool: p, holder: p.start(holder), borrower: p.start(borrower)}
	l.own = l.holder.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
	l.holder.send("own")
	p.awaitHeld(l.own, 1)
	l.lent = l.borrower.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
	l.holder.send("lent")
	p.awaitHeld(l.lent, 1)
	return l
}

// othersFlow shows that a new consumer gets other keys, and nothing of the one that is lent.
func (l *loan) othersFlow(at *member) {
	l.Helper()
	var seen journal
	at.send(append([]string{"lent"}, numbered(20)...)...)
	at.consume(traffic.ConsumerOptions{Prefetch: 1, Decide: seen.ack})
	rig.Eventually(l, "the other keys flow", func() bool {
		return seen.count(func(d traffic.Delivery) bool { return strings.HasPrefix(d.Key, "other") }) == 20
	})
	if seen.count(func(d traffic.Delivery) bool { return d.Key == "lent" }) > 0 {
		l.Error("a key was delivered while a borrower's app held it")
	}
}

func TestIdleMembersShareABacklogOnOneShard(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		const messages = 300
		p := newPool(t, backend, 1)
		members := []*member{p.start(), p.start(), p.start()}
		awaitPool(members...)
		p.NewPublisher(t, members[0].app, traffic.PublisherOptions{Queue: queue, Keys: 40}).Publish(t, messages)
		var consumers []*traffic.Consumer
		for _, m := range members {
			// Requeues must keep their place in their key, wherever they happen.
			options := worker
			options.Decide = func(d traffic.Delivery) traffic.Verdict {
				if d.Seq%10 == 0 && !d.Redelivered {
					return traffic.Requeue
				}
				return traffic.Ack
			}
			consumers = append(consumers, m.consume(options))
		}
		p.finish()
		for i, consumer := range consumers {
			if got := consumer.Received(); got < messages/10 {
				t.Errorf("consumer %d got %d of %d messages", i, got, messages)
			}
		}
		if counts := p.Counts(); counts.RepeatsAfterAck > 0 || counts.Repeats > messages/10 {
			t.Errorf("messages came again that no app had requeued: %+v", counts)
		}
		members[0].awaitStatus("all is settled, and loans are counted", func(s status.Pool) bool { return s.Queues[0].Lag == 0 && s.Queues[0].Lent > 0 })
	})
}

func TestATakenOverBacklogIsShared(t *testing.T) {
	extra(t)
	const messages = 300
	p := newPool(t, "quorum", 4)
	direct := p.vhost.Dial(t)
	rig.DeclareQueue(t, direct, queue, nil)
	p.NewPublisher(t, direct, traffic.PublisherOptions{Queue: queue}).Publish(t, messages)
	p.started = 1
	members := []*member{p.start(), p.start()}
	awaitPool(members...)
	first, second := members[0].consume(worker), members[1].consume(worker)
	p.finishWithoutRepeats()
	if min(first.Received(), second.Received()) < messages/10 {
		t.Errorf("the consumers got %d and %d messages", first.Received(), second.Received())
	}
}

func TestWithNoOrderEveryIdleWorkerGetsWork(t *testing.T) {
	extra(t)
	l := newPool(t, "classic", 1).with("order: none").lend(nil, nil)
	l.lent.Resume()
	l.holder.send(slices.Repeat([]string{"own"}, 39)...)
	l.awaitAcked(40)
}

func TestKeysBehindAStuckHoldersWindowAreLent(t *testing.T) {
	extra(t)
	p := newPool(t, "classic", 1).with("prefetch: 50")
	holder, borrower := p.start(), p.start()
	own := holder.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
	holder.send(append(slices.Repeat([]string{"own"}, 200), numbered(20)...)...)
	p.awaitHeld(own, 1)
	borrower.consume(traffic.ConsumerOptions{Prefetch: 1})
	p.awaitAcked(20)
	own.Resume()
	p.finishWithoutRepeats()
}

func TestEachStreamGroupBorrowsOnlyItsOwn(t *testing.T) {
	extra(t)
	p := newPool(t, "stream", 1)
	holder, borrower := p.start(), p.start()
	inGroup := func(name string, options traffic.ConsumerOptions) traffic.ConsumerOptions {
		options.Prefetch, options.Arguments = 1, amqp.Table{"x-shardproxy-group": name}
		return options
	}
	stuck := holder.consume(inGroup("billing", traffic.ConsumerOptions{Paused: true}))
	audit := borrower.consume(inGroup("audit", traffic.ConsumerOptions{}))
	holder.send(numbered(10)...)
	p.awaitHeld(stuck, 1)
	billing := borrower.consume(inGroup("billing", traffic.ConsumerOptions{}))
	rig.Eventually(t, "each group has every message", func() bool { return billing.Received() >= 9 && audit.Received() >= 10 })
	if billing.Received() != 9 || audit.Received() != 10 {
		t.Errorf("the groups got %d and %d messages", billing.Received(), audit.Received())
	}
}

func TestABalancedQueueLendsNothing(t *testing.T) {
	extra(t)
	p := newPool(t, "classic", 4)
	members, _ := p.startConsuming(2, traffic.ConsumerOptions{Prefetch: 1})
	awaitShares(members)
	for range 20 {
		members[0].awaitCovered()
	}
	p.finishWithoutRepeats()
	if lent := members[0].Status(t).Queues[0].Lent; lent > 0 {
		t.Errorf("%d messages were lent", lent)
	}
}

func TestALentKeyOutlastsItsHolder(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		l := newPool(t, backend, 1).lend(nil, nil)
		l.holder.awaitStatus("the loan is shown", func(s status.Pool) bool {
			shard := s.Queues[0].Generations[0].Shards[0]
			return shard.Unacked == 2 && len(shard.Loans) == 1 && rig.NameOf(shard.Loans[0].Member) == l.borrower.Name
		})
		l.holder.Kill()
		l.othersFlow(l.borrower)
		l.lent.Resume()
		l.finish()
	})
}

// With gossip off, the next holder has only the broker to tell it of the loan.
func TestAHolderOutsideThePoolRespectsALentKey(t *testing.T) {
	extra(t)
	l := newPool(t, "quorum", 1).lend(nil, nil)
	outsider := l.start(settings{"gossip": "off"})
	// A stopping member leaves the shard's line, and its app keeps what it holds.
	l.borrower.Signal(syscall.SIGTERM)
	l.holder.awaitStatus("the borrower is no standby", func(s status.Pool) bool { return len(s.Queues[0].Generations[0].Shards[0].Standbys) == 0 })
	l.holder.Kill()
	l.othersFlow(outsider)
	l.lent.Resume()
	l.finish()
}

func TestADeadBorrowersLoansComeAgain(t *testing.T) {
	extra(t)
	for name, end := range map[string]func(*member){"killed": func(m *member) { m.Kill() }, "frozen": func(m *member) { m.Freeze() }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPool(t, "classic", 1)
			if name == "frozen" {
				rig.OnlyLong(t, "the broker takes three heartbeats to drop the borrower")
				p.common["heartbeat"] = nil
			}
			l := p.lend(nil, nil)
			l.lent.Disown()
			end(l.borrower)
			l.holder.send("lent")
			l.own.Resume()
			l.awaitAcked(3)
			l.Check(t)
			l.borrower.Kill()
		})
	}
}

func TestACutLinkRepeatsNothing(t *testing.T) {
	extra(t)
	links := &network{pool: newPool(t, "classic", 1)}
	l := links.pool.lend(links.settings(0), links.settings(1))
	links.split()
	l.othersFlow(l.holder)
	l.lent.Resume()
	l.own.Resume()
	l.finishWithoutRepeats()
}

func TestAStoppingHolderWaitsForItsLoans(t *testing.T) {
	extra(t)
	for _, inTime := range []bool{true, false} {
		t.Run(fmt.Sprint("settled in time: ", inTime), func(t *testing.T) {
			t.Parallel()
			l := newPool(t, "quorum", 1).lend(settings{"grace": map[bool]string{true: "30s", false: "1s"}[inTime]}, nil)
			l.holder.send("lent", "lent")
			l.holder.Signal(syscall.SIGTERM)
			l.own.Stop(t)
			rig.Check(t, "close", l.holder.app.Close())
			if inTime {
				throughout(t, 1500*time.Millisecond, "the holder waits", func() bool { return !l.holder.Exited() })
				l.lent.Resume()
			}
			if code := l.holder.Wait(t); code != 0 {
				t.Errorf("the holder exited with %d", code)
			}
			if inTime {
				l.finishWithoutRepeats()
				return
			}
			l.othersFlow(l.borrower)
			var seen journal
			l.borrower.consume(traffic.ConsumerOptions{Decide: seen.ack})
			l.lent.Resume()
			l.finish()
			if flagged := seen.count(func(d traffic.Delivery) bool { return d.Redelivered && d.Seq > 0 }); flagged > 0 {
				t.Errorf("%d messages were flagged that no app had seen", flagged)
			}
		})
	}
}

func TestLoansAreCountedPurgedAndDeadLettered(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 1)
		p.started = 1
		holder, borrower := p.start(), p.start()
		rig.DeclareQueue(t, holder.app, "dead", nil)
		rig.DeclareQueue(t, holder.app, queue, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
		own := holder.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
		holder.send("own")
		p.awaitHeld(own, 1)
		lent := borrower.consume(traffic.ConsumerOptions{Prefetch: 5, Paused: true, Decide: func(traffic.Delivery) traffic.Verdict { return traffic.Reject }})
		// Under strict order the second waits at the borrower, and the third at the holder.
		holder.send("lent", "lent", "lent")
		p.awaitHeld(lent, 1)
		channel := rig.Channel(t, borrower.app)
		count := func(name string) int {
			shown, err := channel.QueueDeclarePassive(name, true, false, false, false, nil)
			rig.Check(t, "count", err)
			return shown.Messages
		}
		rig.Eventually(t, "two messages are counted", func() bool { return count(queue) == 2 })
		_, err := channel.QueuePurge(queue, false)
		rig.Check(t, "purge", err)
		rig.Eventually(t, "none is counted", func() bool { return count(queue) == 0 })
		lent.Resume()
		holder.send("lent")
		rig.Eventually(t, "both rejects are dead-lettered", func() bool { return count("dead") == 2 })
		if got := lent.Received(); got != 2 {
			t.Errorf("the borrower's app got %d messages, so some that were purged", got)
		}
	})
}

// The alarm blocks the control log, so the borrower's keys can be stated only by gossip.
func loansGoOnWithoutAppending(p *pool, awaitAlarm, awaitEnd func()) {
	p.policy, p.shards = strings.Replace(p.policy, "shards: 6", "shards: 1", 1), 1
	l := p.lend(nil, nil)
	l.holder.send(append([]string{"lent"}, numbered(20)...)...)
	awaitAlarm()

	var taken atomic.Int32
	second := l.borrower.consume(traffic.ConsumerOptions{Prefetch: 1, Decide: func(traffic.Delivery) traffic.Verdict {
		if taken.Add(1) > 10 {
			return traffic.Keep
		}
		return traffic.Ack
	}})
	l.holder.awaitStatus("the acks of ten loans have arrived", func(s status.Pool) bool { return s.Queues[0].Lent == 10 && second.Held() == 1 })
	l.holder.Kill()
	l.borrower.consume(traffic.ConsumerOptions{})
	// That leaves the two that are held, and the one behind the lent key.
	l.awaitAcked(20)
	l.lent.Resume()
	l.awaitAcked(22)
	l.Check(p)
	awaitEnd()
}

// killer is a pool in which the message with the key "poison" kills the sidecar that delivers it.
type killer struct {
	*pool
	deaths chan *member
	seen   journal
}

func (k *killer) consume(m *member, prefetch int) {
	m.consume(traffic.ConsumerOptions{Prefetch: prefetch, Work: 5 * time.Millisecond, Decide: func(d traffic.Delivery) traffic.Verdict {
		if d.Key != "poison" {
			return k.seen.ack(d)
		}
		m.Kill()
		k.deaths <- m
		return traffic.Keep
	}})
}

// replaceUntilParked starts a new pod for each that dies, and checks who was blamed.
func (k *killer) replaceUntilParked(witness *member, prefetch, others int) {
	k.Helper()
	const limit = 3
	deaths, parked := 0, ""
	k.consume(k.start(), prefetch)
	rig.Eventually(k, "the message is parked, and the rest is done", func() bool {
		if len(k.deaths) > 0 {
			<-k.deaths
			deaths++
			k.consume(k.start(), prefetch)
		}
		if k.Counts().Acked == others {
			parked = rig.CLI(k, "dlq", "list", queue, "--json", "--config", witness.ConfigFile)
		}
		return deaths > limit+2 || strings.Contains(parked, "poison")
	})
	if deaths < limit || deaths > limit+2 {
		k.Fatalf("the message killed %d pods, with a limit of %d", deaths, limit)
	}
	k.Logf("the message killed %d pods", deaths)
	if strings.Contains(parked, "other-") {
		k.Errorf("parked: %s", parked)
	}
	if blamed := k.seen.count(func(d traffic.Delivery) bool { return d.Headers["x-delivery-count"] != nil }); blamed > 0 {
		k.Errorf("%d other messages were blamed", blamed)
	}
}

func newKiller(t *testing.T, backend string) (*killer, *member) {
	k := &killer{pool: newPool(t, backend, 1).with("max_deliveries: 3"), deaths: make(chan *member, 16)}
	k.started = 1
	witness := k.start()
	rig.DeclareQueue(t, witness.app, queue, amqp.Table{"x-queue-type": "quorum"})
	witness.declare()
	return k, witness
}

func TestAMessageThatKillsItsHolderIsParked(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		k, witness := newKiller(t, backend)
		// Otherwise each new pod would wait for gossip to find the last one dead.
		k.common["gossip"] = "off"
		witness.send(slices.Insert(numbered(12), 4, "poison")...)
		k.replaceUntilParked(witness, 10, 12)
	})
}

func TestAMessageThatKillsItsBorrowersIsParked(t *testing.T) {
	extra(t)
	k, holder := newKiller(t, "quorum")
	own := holder.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
	holder.send(append([]string{"own"}, slices.Insert(numbered(12), 4, "poison")...)...)
	k.awaitHeld(own, 1)
	k.replaceUntilParked(holder, 10, 12)
}
