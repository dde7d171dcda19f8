package management

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func client(t *testing.T, args ...string) *Client {
	cfg, err := config.FromArgs(args...)
	rig.Check(t, "settings", err)
	return New(cfg)
}

func setUp(t *testing.T) (*rig.VHost, *amqp.Channel, *Client) {
	vhost := rig.Shared(t).NewVHost(t)
	return vhost, rig.Channel(t, vhost.Dial(t)), client(t, "--broker", vhost.URL(), "--management", vhost.Broker.ManagementURL)
}

func putPolicy(t *testing.T, vhost *rig.VHost, name, pattern, applyTo string, priority int, definition map[string]any) {
	policy := rabbithole.Policy{Pattern: pattern, ApplyTo: applyTo, Priority: priority, Definition: definition}
	rig.Check(t, "policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, name, policy))) //nolint:bodyclose // Done closes it.
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func TestNewQueueHasItsEffectiveSettingsAtOnce(t *testing.T) {
	vhost, channel, c := setUp(t)
	putPolicy(t, vhost, "low", ".*", "all", 0, map[string]any{"expires": 600000})
	putPolicy(t, vhost, "main", `^(?!amq\.|other)`, "queues", 1, map[string]any{
		"dead-letter-exchange": "policy", "dead-letter-routing-key": "dead", "message-ttl": 5000, "max-length": 50,
		"max-length-bytes": 9000, "overflow": "reject-publish"})
	putPolicy(t, vhost, "streams only", ".*", "all", 9, map[string]any{"max-age": "1D"})
	operator := rabbithole.OperatorPolicy{Pattern: "^q", ApplyTo: "queues", Definition: map[string]any{"max-length": 20, "max-length-bytes": 99000}}
	rig.Check(t, "operator policy", rig.Done(vhost.Management.PutOperatorPolicy(vhost.Name, "cap", operator))) //nolint:bodyclose // Done closes it.

	for queueType, overflow := range map[string]string{classic: "drop-head", quorum: "reject-publish"} {
		name := "q/%?# " + queueType
		_, err := channel.QueueDeclare(name, true, false, false, false, amqp.Table{
			"x-queue-type": queueType, "x-dead-letter-exchange": "own", "x-message-ttl": 1000, "x-max-length": 30, "x-overflow": "drop-head"})
		rig.Check(t, "declare", err)
		queue, err := c.QueueSettings(t.Context(), vhost.Name, name)
		rig.Check(t, "settings", err)
		equal(t, name, queue.Arguments.Decoded(), map[string]any{
			"x-queue-type": queueType, "x-dead-letter-exchange": "own", "x-dead-letter-routing-key": "dead", "x-message-ttl": int64(1000),
			"x-max-length": int64(20), "x-max-length-bytes": int64(9000), "x-overflow": overflow})
		if length, _ := queue.Own.Integer("x-max-length"); length != 30 {
			t.Errorf("%s was declared with %v", name, queue.Own.Decoded())
		}
		queue.Arguments, queue.Own = nil, nil
		equal(t, name, queue, Queue{Exists: true, Type: queueType, Durable: true})
	}

	missing, err := c.QueueSettings(t.Context(), vhost.Name, "other")
	rig.Check(t, "missing queue", err)
	equal(t, "missing queue", missing, Queue{Arguments: wire.Table{}.Append("x-expires", wire.Long(600000))})
	policies, err := c.Policies(t.Context(), vhost.Name)
	rig.Check(t, "policies", err)
	arguments, err := Effective(policies, "other", stream, nil)
	rig.Check(t, "missing stream", err)
	equal(t, "missing stream", arguments.Decoded(), map[string]any{"x-max-age": "1D"})

	_, err = channel.QueueDeclare("private", false, true, true, false, nil)
	rig.Check(t, "declare", err)
	private, err := c.QueueSettings(t.Context(), vhost.Name, "private")
	rig.Check(t, "exclusive queue", err)
	equal(t, "exclusive, auto-delete, durable", []bool{private.Exclusive, private.AutoDelete, private.Durable}, []bool{true, true, false})
}

func TestTopology(t *testing.T) {
	vhost, channel, c := setUp(t)
	rig.Check(t, "exchange", channel.ExchangeDeclare("a.b", "topic", true, false, false, false, amqp.Table{"alternate-exchange": "spare"}))
	shards := []string{"sharding: a.b - rabbit@one - 0", "sharding: a.b - rabbit@one - 1", "sharding: a.b - rabbit@two - 0"}
	for _, name := range []string{shards[2], "sharding: a.b - c - rabbit@one - 0", shards[1], "sharding: axb - rabbit@one - 0", shards[0]} {
		_, err := channel.QueueDeclare(name, true, false, false, false, nil)
		rig.Check(t, "declare", err)
	}
	rig.Check(t, "bind", channel.QueueBind(shards[0], "k.#", "a.b", false, amqp.Table{"n": []any{1, 1.5, true}}))

	found, err := c.PluginShards(t.Context(), vhost.Name, "a.b")
	rig.Check(t, "shards", err)
	equal(t, "shards", found, shards)
	declared, err := c.Exchange(t.Context(), vhost.Name, "a.b")
	rig.Check(t, "exchange", err)
	equal(t, "exchange", declared, Exchange{Exists: true, Type: "topic", Durable: true, Arguments: wire.Table{}.Append("alternate-exchange", wire.String("spare"))})
	missing, err := c.Exchange(t.Context(), vhost.Name, "none")
	rig.Check(t, "missing exchange", err)
	equal(t, "missing exchange", missing, Exchange{})
	bindings, err := c.BindingsFrom(t.Context(), vhost.Name, "a.b")
	rig.Check(t, "bindings", err)
	equal(t, "bindings", bindings, []Binding{{Destination: shards[0], RoutingKey: "k.#",
		Arguments: wire.Table{}.Append("n", wire.Array(wire.Long(1), encodeNumber(1.5), wire.Bool(true)))}})
}

func TestErrorsAreNotTakenForAbsenceAndHideThePassword(t *testing.T) {
	vhost, _, c := setUp(t)
	for what, args := range map[string][]string{
		"wrong password": {"--management", strings.Replace(vhost.Broker.ManagementURL, "://", "://nobody:hunter2@", 1)},
		"wrong path":     {"--management", vhost.Broker.ManagementURL + "/elsewhere"},
	} {
		_, err := client(t, append(args, "--broker", vhost.URL())...).Exchange(t.Context(), vhost.Name, "x")
		if err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", what, err)
		}
	}
	if _, err := c.QueueSettings(t.Context(), vhost.Name+"-missing", "q"); err == nil {
		t.Error("a missing vhost gave no error")
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := c.Policies(cancelled, vhost.Name); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
}

func TestPluginPolicyOverTLS(t *testing.T) {
	node := rig.StartNode(t, rig.Options{Plugins: []string{"rabbitmq_sharding"}, TLS: true})
	vhost := node.NewVHost(t)
	args := []string{"--broker", vhost.URL(), "--management", node.TLSManagementURL}
	if _, err := client(t, args...).Policies(t.Context(), vhost.Name); err == nil {
		t.Error("an unknown authority was trusted")
	}
	c := client(t, append(args, "--broker-tls-ca", node.Authority.File)...)
	putPolicy(t, vhost, "shard", "^hot", "all", 0, map[string]any{"shards-per-node": 2})
	putPolicy(t, vhost, "hide", "^hot-hidden", "exchanges", 1, map[string]any{"alternate-exchange": "spare"})
	channel := rig.Channel(t, vhost.Dial(t))
	for name, want := range map[string]int{"hot": 2, "hot-hidden": 0, "cold": 0} {
		rig.Check(t, "exchange", channel.ExchangeDeclare(name, "x-modulus-hash", true, false, false, false, nil))
		policy, err := c.PluginPolicy(t.Context(), vhost.Name, name)
		rig.Check(t, "policy", err)
		equal(t, name+" has the plugin's policy", policy != nil, want > 0)
		rig.Eventually(t, "the plugin's shards of "+name, func() bool {
			shards, err := c.PluginShards(t.Context(), vhost.Name, name)
			return err == nil && len(shards) == want
		})
	}
}

func TestNegativeDeliveryLimitIsNoLimit(t *testing.T) {
	limitOf := func(n int64) wire.Table { return wire.Table{}.Append("x-delivery-limit", wire.Long(n)) }
	for _, c := range [][3]int64{{-1, 5, 5}, {5, -1, 5}, {7, 5, 5}, {-1, -1, -1}} {
		equal(t, "limit", merge(limitOf(c[0]), limitOf(c[1]), target{kind: quorum}.precedence), limitOf(c[2]))
	}
}
