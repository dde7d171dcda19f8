package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// This file has the usual set-up. The queue orders is bound to a topic exchange. A policy sends its dead letters both to
// a queue where they are judged, and to one from which they come back after a TTL. Other policies match every queue.

const (
	events     = "events"
	deadQueue  = "orders.dead"
	retryQueue = "orders.retry"
	retryDelay = 200 * time.Millisecond
	// Of each publisher's orders, one in rejectEvery is rejected, and one in requeueEvery is requeued at first.
	rejectEvery, requeueEvery = 17, 29
	// An async handler takes up to maxAsyncWork.
	maxAsyncWork = 4 * time.Millisecond
	// currentHeader marks an order that no sidecar of the release can have met.
	currentHeader = "current"
)

// Policy changes move the dead letters from one of these to the other.
var deadLetterExchanges = []string{"dlx.a", "dlx.b"}

// setUp does what a broker's operator does before any app starts.
func (p *pool) setUp() {
	t, connection := p.t, p.vhost.Dial(p.t)
	channel := rig.Channel(t, connection)
	rig.Check(t, "declare "+events, channel.ExchangeDeclare(events, "topic", true, false, false, false, nil))
	rig.DeclareQueue(t, connection, deadQueue, amqp.Table{"x-queue-type": "quorum"})
	rig.DeclareQueue(t, connection, retryQueue, amqp.Table{
		"x-queue-type": "quorum", "x-message-ttl": retryDelay.Milliseconds(), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": orders,
		"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
	})
	for _, exchange := range deadLetterExchanges {
		rig.Check(t, "declare "+exchange, channel.ExchangeDeclare(exchange, "fanout", true, false, false, false, nil))
		rig.Check(t, "bind", channel.QueueBind(deadQueue, "", exchange, false, nil))
		rig.Check(t, "bind", channel.QueueBind(retryQueue, "", exchange, false, nil))
	}
	rig.Check(t, "close", connection.Close())
	rig.Check(t, "set a policy", p.setDeadLettering(p.vhost.Management, 0))

	// These are the least grants that compatibility.md gives.
	queues := strings.Join(queueNames, "|")
	own := `^shardproxy\.|^(` + queues + `)$`
	p.account = p.vhost.NewUser(t, own, own+`|^(dlx\.[ab]|amq\.default)$`, own)
	p.user = p.vhost.NewUser(t, "^("+queues+")$", "^("+queues+"|"+events+`|amq\.default)$`, "^("+queues+"|"+events+")$")
}

// Without at-least-once, the broker itself may lose a dead letter when a node fails.
func (p *pool) setDeadLettering(api *rabbithole.Client, choice int) error {
	return rig.Done(api.PutPolicy(p.vhost.Name, orders, rabbithole.Policy{
		Pattern: "^" + orders + "$", ApplyTo: "queues", Priority: 1, Definition: map[string]any{
			"dead-letter-exchange": deadLetterExchanges[choice%len(deadLetterExchanges)], "dead-letter-strategy": "at-least-once", "overflow": "reject-publish",
		},
	}))
}

// setCatchAlls sets limits that no message of the soak reaches, so that any removal is a fault.
func (p *pool) setCatchAlls(api *rabbithole.Client, choice int) error {
	more := choice % 1000
	err := rig.Done(api.PutOperatorPolicy(p.vhost.Name, "all", rabbithole.OperatorPolicy{
		Pattern: ".*", ApplyTo: "queues", Definition: map[string]any{"delivery-limit": 1000 + more, "message-ttl": 86_400_000 + more},
	}))
	if err != nil {
		return err
	}
	return rig.Done(api.PutPolicy(p.vhost.Name, "all", rabbithole.Policy{
		Pattern: ".*", ApplyTo: "queues", Definition: map[string]any{"max-length": 10_000_000 + more},
	}))
}

// changePolicies asks a node that the round leaves alone.
func (p *pool) changePolicies(choice int, round Round) {
	node := 0
	for slices.ContainsFunc(round, func(f Fault) bool { return slices.Contains(nodeLane, f.Kind) && f.Target == node }) {
		node++
	}
	api := p.cluster.Nodes[node].Management
	rig.Eventually(p.t, "the broker takes the new policies", func() bool {
		return p.setDeadLettering(api, choice) == nil && p.setCatchAlls(api, choice) == nil
	})
}

func (p *pool) markOrder(_ traffic.Message, order *amqp.Publishing) {
	if p.current.Load() {
		order.Headers[currentHeader] = true
	}
}

func (p *pool) handleOrder(d traffic.Delivery) traffic.Verdict {
	time.Sleep(rand.N(maxAsyncWork))
	wrongRoute := !d.Retry && (d.Exchange != events || d.RoutingKey != d.Key)
	if d.Headers[currentHeader] == true && (wrongRoute || showsSidecar(d.Headers) || d.Expiration != "") {
		p.journal.breach("%s came from %q with the key %q, the expiration %q and %v", d.Message, d.Exchange, d.RoutingKey, d.Expiration, d.Headers)
	}
	switch {
	case d.Retry:
	case d.Seq%rejectEvery == 0:
		return traffic.Reject
	case d.Seq%requeueEvery == 0 && !d.Redelivered:
		return traffic.Requeue
	}
	return traffic.Ack
}

func showsSidecar(headers amqp.Table) bool {
	for name := range headers {
		if strings.HasPrefix(name, "x-shardproxy-") {
			return true
		}
	}
	return false
}

// readDeadLetters is an app with no sidecar.
func (p *pool) readDeadLetters(ctx context.Context, connection *amqp.Connection, _ func(int)) error {
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	if err := channel.Qos(window, 0, false); err != nil {
		return err
	}
	letters, err := channel.ConsumeWithContext(ctx, deadQueue, "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	for letter := range letters {
		m := p.queue(orders).history.DeadLetter(letter.Body)
		if letter.Headers[currentHeader] == true && !isPlainDeadLetter(m, letter) {
			p.journal.breach("the dead letter of %s has the key %q, the expiration %q and %v", m, letter.RoutingKey, letter.Expiration, letter.Headers)
		}
		if err := letter.Ack(false); err != nil {
			return err
		}
	}
	return nil
}

// isPlainDeadLetter allows the one difference that queue-settings.md gives, for when the real queue does the work.
func isPlainDeadLetter(m traffic.Message, letter amqp.Delivery) bool {
	h := letter.Headers
	exchange := fmt.Sprint(h["x-first-death-exchange"])
	return h["x-first-death-queue"] == orders && h["x-first-death-reason"] == "rejected" && (exchange == events || strings.HasSuffix(exchange, "-rejected")) &&
		letter.RoutingKey == m.Key && h[traffic.KeyHeader] == m.Key && letter.Expiration == "" && !showsSidecar(h)
}
