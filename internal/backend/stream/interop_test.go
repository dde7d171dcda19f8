package stream

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/amqp"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/message"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func (f *fixture) official() *stream.Environment {
	options, err := f.client.libraryOptions(f.client.seeds(anyNode)[0])
	rig.Check(f.t, "options", err)
	env, err := stream.NewEnvironment(options)
	rig.Check(f.t, "connect the official client", err)
	f.t.Cleanup(func() { _ = env.Close() })
	return env
}

func (f *fixture) officialRead(env *stream.Environment, shard, count int) (messages []*amqp.Message) {
	var mu sync.Mutex
	c, err := env.NewConsumer(f.g.ShardName(shard), func(_ stream.ConsumerContext, m *amqp.Message) {
		mu.Lock()
		defer mu.Unlock()
		messages = append(messages, m)
	}, stream.NewConsumerOptions().SetOffset(stream.OffsetSpecification{}.First()))
	rig.Check(f.t, "consume", err)
	defer c.Close()
	rig.Eventually(f.t, "the official client reads", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(messages) >= count
	})
	return messages
}

func (f *fixture) plainRead(count int) (deliveries []amqp091.Delivery) {
	channel := rig.Channel(f.t, f.vhost.Dial(f.t))
	closed := channel.NotifyClose(make(chan *amqp091.Error, 1))
	rig.Check(f.t, "qos", channel.Qos(count, 0, false))
	all, err := channel.Consume(f.g.ShardName(0), "", false, false, false, false, amqp091.Table{"x-stream-offset": "first"})
	rig.Check(f.t, "consume", err)
	for len(deliveries) < count {
		select {
		case d, open := <-all:
			if !open {
				f.t.Fatalf("closed after %d messages: %v", len(deliveries), <-closed)
			}
			deliveries = append(deliveries, d)
		case <-time.After(rig.Patience):
			f.t.Fatalf("only %d messages came", len(deliveries))
		}
	}
	return deliveries
}

func TestKeysLandWhereTheOfficialClientPutsThem(t *testing.T) {
	t.Parallel()
	vectors := rig.HashVectors(t)
	f := newFixture(t, 3)
	env, p, want := f.official(), f.publisher(), make([][]string, 3)
	for _, v := range vectors {
		p.write(f.g.Placement().Shard(v.Key), wire.Message{RoutingKey: "ours", Body: []byte(v.Key)})
		want[v.Partition["3"]] = append(want[v.Partition["3"]], v.Key)
	}
	p.confirm()
	for shard, keys := range want {
		for i, m := range f.officialRead(env, shard, len(keys)) {
			if string(m.GetData()) != keys[i] || m.Annotations["x-routing-key"] != "ours" {
				t.Fatalf("partition %d has %q for %q, %v", shard, m.GetData(), keys[i], m.Annotations)
			}
		}
	}
	byBody := stream.NewHashRoutingStrategy(func(m message.StreamMessage) string { return string(m.GetData()[0]) })
	producer, err := env.NewSuperStreamProducer(f.g.Base, stream.NewSuperStreamProducerOptions(byBody))
	rig.Check(t, "make a producer", err)
	for _, v := range vectors {
		rig.Check(t, "send", producer.Send(amqp.NewMessage([]byte(v.Key))))
	}
	source := f.source(SourceOptions{})
	for shard, keys := range want {
		for i, d := range f.open(source, shard, true).got(2 * len(keys))[len(keys):] {
			if string(d.Body) != keys[i] || d.RoutingKey != f.g.ShardName(shard) || d.Undecodable != nil {
				t.Fatalf("partition %d has %+v for %q", shard, d, keys[i])
			}
		}
	}
}

// rawMessage makes the official client send bytes as they are.
type rawMessage struct {
	*amqp.AMQP10
	record string
}

func (m rawMessage) MarshalBinary() ([]byte, error) { return []byte(m.record), nil }

func TestCompressedAndBrokenRecords(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	env, c, none := f.official(), f.drainer(SourceOptions{}), stream.Compression{}
	for i, compression := range []stream.Compression{none.None(), none.Gzip(), none.Snappy(), none.Lz4(), none.Zstd()} {
		producer, err := env.NewProducer(f.g.ShardName(0), stream.NewProducerOptions().SetSubEntrySize(10).SetCompression(compression))
		rig.Check(t, "make a producer", err)
		rig.Check(t, "send", producer.BatchSend([]message.StreamMessage{
			amqp.NewMessage([]byte("before")), rawMessage{amqp.NewMessage(nil), "junk"}, amqp.NewMessage([]byte("after")),
		}))
		for j, d := range c.got(3*i + 3)[3*i:] {
			if string(d.Body) != []string{"before", "junk", "after"}[j] || (d.Undecodable != nil) != (j == 1) {
				t.Fatalf("%v: record %d is %+v", compression, j, d)
			}
		}
	}
}

func TestPositionIsTheOfficialClients(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 10, 1).confirm()
	env, c := f.official(), f.holder(SourceOptions{Position: "billing"})
	got := c.got(10)
	c.Ack(ids(got[:4]))
	c.release(allSeen)
	if last, err := env.QueryOffset("billing", "orders-0"); err != nil || uint64(last) != got[3].ID {
		t.Fatalf("the official client sees %d, %v", last, err)
	}
	rig.Check(t, "store", env.StoreOffset("billing", "orders-0", int64(got[6].ID)))
	rig.Eventually(t, "stored", func() bool { return f.position("billing").Messages == 3 })
	expect(t, "after the official client", f.holder(SourceOptions{Position: "billing"}).toEnd(), run(7, 10))
}

func TestTopology(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 11)
	rig.Check(t, "unbind", rig.Channel(t, f.vhost.Dial(t)).QueueUnbind("orders-3", "3", "orders", amqp091.Table{"x-stream-partition-order": int64(3)}))
	env := f.official()
	_ = env.DeclareSuperStream("orders", stream.NewPartitionsOptions(11))
	if partitions, _, _ := f.client.Describe(t.Context(), "orders"); len(partitions) != 10 {
		t.Fatal("the library now finishes a half-made super stream, so Declare could use it")
	}
	rig.Check(t, "declare again", f.client.Make(t.Context(), &f.g, nil))
	if partitions, keys, err := f.client.Describe(t.Context(), "orders"); !slices.Equal(partitions, f.g.ShardNames()) || keys != nil {
		t.Fatalf("got %v, %v, %v", partitions, keys, err)
	}
	if queue, err := f.vhost.Management.GetQueue(f.vhost.Name, "orders-0"); err != nil || queue.Arguments["x-max-age"] != "604800s" {
		t.Fatalf("got %+v, %v", queue, err)
	}
	regions := []string{"us", "eu"}
	rig.Check(t, "declare", env.DeclareSuperStream("regions", stream.NewBindingsOptions(regions)))
	if partitions, keys, err := f.client.Describe(t.Context(), "regions"); len(partitions) != 2 || !slices.Equal(keys, regions) {
		t.Fatalf("got %v, %v, %v", partitions, keys, err)
	}
	f.g.Base, f.g.Shards = "tuned", 1
	f.g.Stream = routing.StreamSettings{MaxAge: time.Minute, MaxBytes: 1e9, SegmentBytes: 1e6, LeaderLocator: "client-local", FilterBytes: 32, Replicas: 1}
	rig.Check(t, "declare with every setting", f.client.Make(t.Context(), &f.g, nil))
}

// awkwardProperties are those that the broker's mapping loses or chokes on.
func awkwardProperties() (all []wire.Properties) {
	nan := wire.Value{Type: 'd', Data: wire.Long(int64(math.Float64bits(math.NaN()))).Data}
	values := []wire.Value{
		wire.String(""), wire.String("\xff\x00"), wire.String(strings.Repeat("long", 2000)), wire.Bytes([]byte{1}), wire.Bool(true),
		wire.Long(-1), wire.Timestamp(1e9), wire.Timestamp(-1), nan, {Type: 'V'}, {Type: 'D', Data: []byte{2, 0, 0, 0, 1}},
		{Type: 'b', Data: []byte{0xff}}, {Type: 's', Data: []byte{0xff, 0}}, {Type: 'I', Data: []byte{1, 2, 3, 4}},
		{Type: 'f', Data: []byte{0x3f, 0x80, 0, 0}}, wire.Array(), wire.Nested(nil),
	}
	for _, v := range values {
		values = append(values, wire.Array(v), wire.Nested(wire.Table{}.Append("inner", v)))
	}
	for _, name := range []string{
		"plain", "x-plain", "CC", "BCC", "x-cc", "x-death", "x-opt-deaths", "x-exchange", "x-routing-key", "x-basic-expiration",
		"x-stream-filter-value", "x-stream-offset", "x-delivery-count", "x-opt-rabbitmq-received-time", "x-amqp-1.0-properties",
		"x-shardproxy-restore", "x-shardproxy-origin", "x-\xff", "\xff", "",
	} {
		for _, v := range values {
			all = append(all, wire.Properties{wire.Headers: wire.Table{}.Append(name, v)})
		}
	}
	for _, property := range []wire.Property{wire.ContentType, wire.ContentEncoding, wire.CorrelationID, wire.ReplyTo, wire.MessageID, wire.Type, wire.UserID, wire.AppID, wire.ClusterID} {
		for _, text := range []string{"", "\xff", "amqp-1.0", "/queues/%zz", strings.Repeat("é", 127), "urn:uuid:0123ABCD-0000-0000-0000-000000000000", "urn:uuid:" + strings.Repeat("z", 36)} {
			var p wire.Properties
			p[property] = []byte(text)
			all = append(all, p)
		}
	}
	return append(all, wire.Properties{}, wire.Properties{wire.Headers: {}}, wire.Properties{wire.Expiration: []byte("315360000000")},
		wire.Properties{wire.DeliveryMode: {0}, wire.Priority: {255}, wire.Expiration: []byte("007"), wire.CreationTime: wire.Long(-1).Data})
}

func TestEveryPropertySurvivesAndPlainConsumersDoToo(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	p, all := f.publisher(), awkwardProperties()
	sent := make([]wire.Message, len(all))
	for i := range all {
		sent[i] = wire.Message{Exchange: "in", RoutingKey: strconv.Itoa(i), Properties: all[i].Append(nil), Body: make([]byte, i%2)}
		p.write(0, sent[i])
	}
	p.confirm()
	for i, d := range f.drainer(SourceOptions{}).got(len(all)) {
		if !reflect.DeepEqual(d.Message, sent[i]) {
			t.Fatalf("got  %q\nwant %q\n%v", d.Message, sent[i], d.Undecodable)
		}
	}
	for i, d := range f.plainRead(len(all)) {
		if d.Exchange != "in" || d.RoutingKey != strconv.Itoa(i) {
			t.Fatalf("a plain consumer sees %q, %q for %q", d.Exchange, d.RoutingKey, sent[i])
		}
	}
}

func TestWeStoreWhatTheBrokerWould(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	rig.Check(t, "publish", rig.Channel(t, f.vhost.Dial(t)).Publish("orders", "0", false, false, amqp091.Publishing{
		Headers:     amqp091.Table{"n": int16(7), "x-nested": amqp091.Table{"a": []any{"b", true}}, "CC": []any{"other"}, "at": time.Unix(1e9, 0)},
		ContentType: "text/plain", ContentEncoding: "gzip", DeliveryMode: 2, Priority: 3, CorrelationId: "c", Expiration: "60000",
		MessageId: "urn:uuid:0123abcd-0000-0000-0000-000000000000", Timestamp: time.Unix(1e9, 0), Type: "t",
		UserId: f.vhost.Broker.Admin.Name, AppId: "app", Body: []byte("body"),
	}))
	p := f.publisher()
	p.write(0, f.drainer(SourceOptions{}).got(1)[0].Message)
	p.confirm()
	both := f.officialRead(f.official(), 0, 2)
	describe := func(m *amqp.Message) string {
		return fmt.Sprintln(m.Header.Durable, m.Header.Priority, m.Header.TTL, m.Annotations, *m.Properties, m.ApplicationProperties, m.Data)
	}
	if theirs, ours := describe(both[0]), describe(both[1]); theirs != ours || !strings.Contains(ours, "text/plain") {
		t.Fatalf("the broker stored\n%sand we\n%s", theirs, ours)
	}
}

func TestLibraryReadsDeadLettersEmptyAndWeDoNot(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	connection := f.vhost.Dial(t)
	rig.DeclareQueue(t, connection, "expiring", amqp091.Table{"x-dead-letter-exchange": "orders", "x-dead-letter-routing-key": "0"})
	rig.Check(t, "publish", rig.Channel(t, connection).Publish("", "expiring", false, false, amqp091.Publishing{Expiration: "0", Body: []byte("body")}))

	d := f.drainer(SourceOptions{}).got(1)[0]
	var properties wire.Properties
	rig.Check(t, "decode", errors.Join(d.Undecodable, wire.ParseProperties(d.Properties, &properties)))
	if string(d.Body) != "body" || properties.Headers().Text("x-first-death-queue") != "expiring" {
		t.Fatalf("we read %q", d.Message)
	}
	if strings.HasPrefix(f.vhost.Broker.Version(), "3.") {
		return // It stores no record of the deaths.
	}
	got, want := properties.Headers().Decoded()["x-death"], f.plainRead(1)[0].Headers["x-death"].([]any)
	for i, death := range want {
		want[i] = map[string]any(death.(amqp091.Table))
	}
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("x-death is %v, and through the broker %v", got, want)
	}
	if body := f.officialRead(f.official(), 0, 1)[0].GetData(); len(body) > 0 {
		t.Fatalf("the library now reads %q, so reconsider our own reader", body)
	}
}

func TestLibraryCannotPublishWhatWeMust(t *testing.T) {
	t.Parallel()
	env := newFixture(t, 1).official()
	producer, err := env.NewProducer("orders-0", nil)
	rig.Check(t, "make a producer", err)
	if err := producer.Send(amqp.NewMessage(make([]byte, 2<<20))); !errors.Is(err, stream.FrameTooLarge) {
		t.Fatalf("a 2 MiB body gave %v, so reconsider our own publisher", err)
	}
}
