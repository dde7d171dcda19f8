package mainjob_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/advise"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func startAdvise(t *testing.T, vhost *rig.VHost, user rig.User, messages int) *rig.Command {
	command := rig.StartCommand(t, "advise", "orders", "--broker", vhost.URLAs(user), "--management", vhost.Management.Endpoint,
		"--messages", fmt.Sprint(messages), "--duration", rig.Patience.String(), "--json")
	rig.Eventually(t, "advise watches", func() bool { return strings.Contains(command.Log(), "Watching") || command.Exited() })
	return command
}

func adviceOf(t *testing.T, command *rig.Command) (report advise.Report) {
	code := command.Wait(t)
	_, output, _ := strings.Cut(command.Log(), "\n")
	if err := json.Unmarshal([]byte(output), &report); err != nil || code != 0 {
		t.Fatalf("exit %d: %s", code, command.Log())
	}
	return report
}

func TestAdviseLeavesTrafficAloneAndItsAdviceWorks(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	direct := vhost.Dial(t)
	channel := rig.Channel(t, direct)
	rig.DeclareQueue(t, direct, "dead", nil)
	rig.DeclareQueue(t, direct, "orders", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1), "x-dead-letter-exchange": "amq.fanout"})
	rig.Check(t, "bind", channel.QueueBind("dead", "", "amq.fanout", false, nil))
	rig.Check(t, "bind", channel.QueueBind("orders", "order.#", "amq.topic", false, nil))
	publishOrders(t, direct, "amq.topic", "order.paid", 30)

	const own = `^shardproxy\.advise\.`
	observer := vhost.NewUser(t, own, own, own+`|^amq\.topic$`)
	command := startAdvise(t, vhost, observer, 300)
	publishOrders(t, direct, "amq.topic", "cart.filled", 30)
	publishOrders(t, direct, "amq.topic", "order.paid", 300)
	report := adviceOf(t, command)
	if c := report.Candidates[0]; report.Verdict != advise.Shard || !slices.Equal(report.Key, []string{"header:order-id"}) || c.Distinct != 100 || c.Present != 1 {
		t.Fatalf("got %s", command.Log())
	}

	if !strings.Contains(report.Policy, "from: [amq.topic]") {
		t.Errorf("with this policy, all traffic takes the inlet:\n%s", report.Policy)
	}

	// Under this policy a careless temporary queue would nack publishers, or dead-letter its copies.
	rig.Check(t, "set a policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, "all", rabbithole.Policy{
		Pattern: `^shardproxy\.advise`, ApplyTo: "queues",
		Definition: map[string]any{"max-length": 5, "overflow": "reject-publish", "dead-letter-exchange": "amq.fanout"},
	})))
	// A command that hangs holds up nobody. These bodies outgrow every buffer between it and the broker.
	// The queue is unbound meanwhile, so that only the temporary one gets them.
	command = startAdvise(t, vhost, observer, 300)
	command.Signal(syscall.SIGSTOP)
	rig.Check(t, "unbind", channel.QueueUnbind("orders", "order.#", "amq.topic", nil))
	rig.Check(t, "confirm", channel.Confirm(false))
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, 1500))
	for range cap(confirms) {
		rig.Check(t, "publish", channel.PublishWithContext(t.Context(), "amq.topic", "order.paid", false, false, amqp.Publishing{Body: make([]byte, 16<<10)}))
	}
	for range cap(confirms) {
		if !rig.Receive(t, confirms).Ack {
			t.Fatal("a publish was nacked")
		}
	}
	command.Kill()
	rig.Eventually(t, "the temporary queues are gone", func() bool {
		queues, err := vhost.Management.ListQueuesIn(vhost.Name)
		return err == nil && len(queues) == 2
	})
	for queue, want := range map[string]int{"orders": 330, "dead": 0} {
		if shown, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil); err != nil || shown.Messages != want {
			t.Fatalf("%s has %d: %v", queue, shown.Messages, err)
		}
	}

	// The printed policy and grant run a sidecar, which finds every message untouched.
	words := strings.Fields(strings.ReplaceAll(report.SidecarGrant, "'", ""))
	account := vhost.NewUser(t, words[5], words[6], words[7])
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: strings.TrimPrefix(report.Policy, "policies:\n"), Settings: map[string]any{"broker": vhost.URLAs(account)},
	})
	deliveries, err := rig.Channel(t, sidecar.Dial(t)).Consume("orders", "", false, false, false, false, nil)
	rig.Check(t, "consume", err)
	for range 330 {
		d := rig.Receive(t, deliveries)
		if d.Redelivered || len(d.Headers) != 1 {
			t.Fatalf("a message was touched: %v, %v", d.Redelivered, d.Headers)
		}
		rig.Check(t, "reject", d.Reject(false))
	}
	rig.Eventually(t, "the grant covers dead-lettering", func() bool {
		shown, err := channel.QueueDeclarePassive("dead", true, false, false, false, nil)
		return err == nil && shown.Messages == 330
	})
	if shards := sidecar.Shards(t, "orders"); len(shards) != report.Shards {
		t.Errorf("there are %d shards", len(shards))
	}
}

// A binding to a hashing exchange would take a share of the messages, and none can be made to the default exchange.
func TestAdviseSeesOtherTrafficByTheFirehose(t *testing.T) {
	if !rig.Long() {
		t.Skip("this needs a private broker; set TEST_LONG=1")
	}
	t.Parallel()
	node := rig.StartNode(t, rig.Options{Plugins: []string{"rabbitmq_consistent_hash_exchange"}})
	vhost := node.NewVHost(t)
	direct := vhost.Dial(t)
	channel := rig.Channel(t, direct)
	rig.Check(t, "declare", channel.ExchangeDeclare("hash", "x-consistent-hash", true, false, false, false, nil))
	rig.DeclareQueue(t, direct, "orders", nil)
	rig.DeclareQueue(t, direct, "other", nil)
	rig.Check(t, "bind", channel.QueueBind("orders", "1", "hash", false, nil))
	unseen := rig.TryCLI(t, "advise", "orders", "--broker", vhost.URL(), "--management", vhost.Management.Endpoint, "--duration", "1ms")
	if unseen.Code != 1 || !strings.Contains(unseen.Stderr, `["hash"] shows only while the firehose is on`) {
		t.Errorf("got %+v", unseen)
	}

	rig.Check(t, "trace", rig.Done(vhost.Management.PutVhost(vhost.Name, rabbithole.VhostSettings{Tracing: true})))
	command := startAdvise(t, vhost, node.Admin, 60)
	publishOrders(t, direct, "", "other", 7)
	publishOrders(t, direct, "", "orders", 30)
	for key := range 10 {
		publishOrders(t, direct, "hash", fmt.Sprint(key), 3)
	}
	report := adviceOf(t, command)
	at := slices.IndexFunc(report.Candidates, func(c advise.Candidate) bool { return c.Key[0] == "header:order-id" })
	if at < 0 || report.Candidates[at].Distinct != 10 || report.Candidates[at].HottestShare != 33.0/60 {
		t.Errorf("got %s", command.Log())
	}
	if shown, err := channel.QueueDeclarePassive("orders", true, false, false, false, nil); err != nil || shown.Messages != 60 {
		t.Errorf("the queue has %d: %v", shown.Messages, err)
	}
}
