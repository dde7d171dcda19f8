package streams_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	native "github.com/rabbitmq/rabbitmq-stream-go-client/pkg/amqp"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/message"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func official(t *testing.T, vhost *rig.VHost) *stream.Environment {
	admin := vhost.Broker.Admin
	env, err := stream.NewEnvironment(stream.NewEnvironmentOptions().SetHost("127.0.0.1").SetPort(vhost.StreamPort()).
		SetUser(admin.Name).SetPassword(admin.Password).SetVHost(vhost.Name).SetRPCTimeout(rig.Patience).
		SetAddressResolver(stream.AddressResolver{Host: "127.0.0.1", Port: vhost.StreamPort()}))
	rig.Check(t, "connect the official client", err)
	t.Cleanup(func() { _ = env.Close() })
	return env
}

func officialRead(t *testing.T, env *stream.Environment, partition string) <-chan *native.Message {
	messages := make(chan *native.Message, 1000)
	_, err := env.NewConsumer(partition, func(_ stream.ConsumerContext, m *native.Message) { messages <- m },
		stream.NewConsumerOptions().SetOffset(stream.OffsetSpecification{}.First()))
	rig.Check(t, "consume with the official client", err)
	return messages
}

func officialWrite(t *testing.T, env *stream.Environment, name string, strategy stream.RoutingStrategy, keys []string) {
	producer, err := env.NewSuperStreamProducer(name, stream.NewSuperStreamProducerOptions(strategy))
	rig.Check(t, "make an official producer", err)
	for _, key := range keys {
		m := native.NewMessage([]byte(key))
		m.ApplicationProperties = map[string]any{"key": key, "from": "native"}
		rig.Check(t, "send", producer.Send(m))
	}
}

func bodyOf(m message.StreamMessage) string { return string(m.GetData()[0]) }

func TestKeysLandAsInTheOfficialClients(t *testing.T) {
	t.Parallel()
	vectors := rig.HashVectors(t)
	for _, shards := range []int{3, 8} {
		vhost := rig.Shared(t).NewVHost(t)
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: fmt.Sprintf(`- {exchange: ^events$, stream_name: log, shards: %d}`, shards)})
		app := sidecar.Dial(t)
		channel := rig.Channel(t, app)
		rig.Check(t, "declare", channel.ExchangeDeclare("events", "x-modulus-hash", true, false, false, false, nil))
		rig.DeclareQueue(t, app, "events", nil)
		var all []string
		want := map[string][]string{}
		for _, v := range vectors {
			// An empty key is no key, and is spread.
			if partition := fmt.Sprint("log-", v.Partition[fmt.Sprint(shards)]); v.Key != "" && len(v.Key) < 256 {
				all, want[partition] = append(all, v.Key), append(want[partition], v.Key)
				rig.Check(t, "publish", channel.Publish("events", v.Key, false, false, amqp.Publishing{Body: []byte(v.Key)}))
			}
		}
		env, direct, through := official(t, vhost), vhost.Dial(t), consume(t, app, "events", 10, nil)
		through.take(len(all))
		officialWrite(t, env, "log", stream.NewHashRoutingStrategy(bodyOf), all)
		for partition, keys := range want {
			read := officialRead(t, env, partition)
			for _, key := range slices.Concat(keys, keys) {
				if got := string(rig.Receive(t, read).GetData()); got != key {
					t.Fatalf("%s has %q in place of %q", partition, got, key)
				}
			}
			for i, d := range consume(t, direct, partition, 10, from("first")).take(len(keys)) {
				if d.RoutingKey != keys[i] || d.Exchange != "events" {
					t.Fatalf("a plain consumer sees %q from %q in place of %q", d.RoutingKey, d.Exchange, keys[i])
				}
			}
		}
		for _, d := range through.take(len(all)) {
			if d.Headers["from"] != "native" || d.Headers["key"] != string(d.Body) || !slices.Contains(want[d.RoutingKey], string(d.Body)) {
				t.Fatalf("the official client's message arrived as %+v", d)
			}
		}
	}
}

func TestAttachBesideNativeClients(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	regions := []string{"emea", "amer", "apac"}
	for name, test := range map[string]struct {
		options  stream.SuperStreamOptions
		strategy stream.RoutingStrategy
	}{
		"by hash":         {stream.NewPartitionsOptions(5), stream.NewHashRoutingStrategy(bodyOf)},
		"by binding keys": {stream.NewBindingsOptions(regions), stream.NewKeyRoutingStrategy(bodyOf)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			vhost := rig.Shared(t).NewVHost(t)
			env := official(t, vhost)
			rig.Check(t, "declare", env.DeclareSuperStream("invoices", test.options))
			partitions, err := env.QueryPartitions("invoices")
			rig.Check(t, "list the partitions", err)
			officialWrite(t, env, "invoices", test.strategy, regions)

			o := startOrders(t, vhost, rig.SidecarOptions{Policies: policy("stream_name: invoices")}, nil)
			c := o.consume(nil)
			c.take(3)
			o.publish(3, func(n int, p *amqp.Publishing) { p.Headers["key"], p.Body = regions[n], []byte(regions[n]) })
			c.expect(0, 3)
			for _, region := range regions {
				places, err := test.strategy.Route(native.NewMessage([]byte(region)), partitions)
				rig.Check(t, "route", err)
				read := officialRead(t, env, places[0])
				for found := 0; found < 2; {
					if string(rig.Receive(t, read).GetData()) == region {
						found++
					}
				}
			}

			_, err = rig.Channel(t, o.app).QueueDelete("orders", false, false, false)
			rig.Check(t, "delete", err)
			if left, err := env.QueryPartitions("invoices"); err != nil || !slices.Equal(left, partitions) {
				t.Errorf("deleting the queue left %v of somebody else's stream: %v", left, err)
			}
		})
	}
}

// rawRecord makes the official client send bytes as they are.
type rawRecord struct{ *native.AMQP10 }

func (rawRecord) MarshalBinary() ([]byte, error) { return []byte("junk"), nil }

func TestAnUndecodableRecordIsParkedAndReported(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "shards: 1, stream_name: log")
	o.publish(1)
	producer, err := official(t, o.vhost).NewProducer("log-0", nil)
	rig.Check(t, "make an official producer", err)
	rig.Check(t, "send", producer.Send(rawRecord{native.NewMessage(nil)}))
	c := o.consume(nil)
	o.awaitStatus("the count", func(q status.Queue) bool { return q.Parked == 1 })
	o.publish(1)
	c.expect(0, 2)
	rig.Eventually(t, "the warning", func() bool { return strings.Contains(o.sidecar.Log(), "cannot be decoded") })

	if text := o.cli("dlq", "replay", "orders"); !strings.Contains(text, "Replayed 0 of 1") {
		t.Errorf("replay says: %s", text)
	}
	if text := o.cli("dlq", "show", "orders", "1"); !strings.Contains(text, "undecodable, offset") || !strings.HasSuffix(text, "\njunk\n") {
		t.Errorf("show says: %s", text)
	}
	if text := o.cli("dlq", "purge", "orders", "--undecodable", "--yes"); !strings.Contains(text, "Deleted 1 of 1") {
		t.Errorf("purge says: %s", text)
	}
}
