package mainjob_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// Each order is rejected twice, and comes back through the default exchange with the routing key "orders".
func TestARetriedMessageStaysOnItsShard(t *testing.T) {
	t.Parallel()
	const orders, tries = 12, 3
	for _, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			vhost := rig.Shared(t).NewVHost(t)
			sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
				Policies: `- {queue: orders, key: "routing-key:2+json:/tenant", shards: 4, max_deliveries: 9, backend: ` + backend + `}`,
			})
			app := sidecar.Dial(t)
			channel := rig.Channel(t, app)
			rig.DeclareQueue(t, app, "retry", amqp.Table{"x-message-ttl": int32(1), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders"})
			rig.DeclareQueue(t, app, "orders", amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "retry"})
			rig.Check(t, "bind", channel.QueueBind("orders", "order.#", "amq.topic", false, nil))
			var body bytes.Buffer
			zipper := gzip.NewWriter(&body)
			_, _ = zipper.Write([]byte(`{"tenant": "acme"}`))
			rig.Check(t, "compress", zipper.Close())
			want := make([]uint64, 4)
			for order := range orders {
				rig.Check(t, "publish", channel.PublishWithContext(t.Context(), "amq.topic", fmt.Sprintf("order.%d.paid", order), false, false,
					amqp.Publishing{MessageId: fmt.Sprint(order), ContentEncoding: "gzip", Body: body.Bytes()}))
				want[(&routing.Generation{Shards: 4}).Placement().Shard(fmt.Sprint(order, "+acme"))] += tries
			}
			deliveries, err := channel.Consume("orders", "", false, false, false, false, nil)
			rig.Check(t, "consume", err)
			seen := map[string]int{}
			for range orders * tries {
				d := rig.Receive(t, deliveries)
				seen[d.MessageId]++
				if retried := seen[d.MessageId] > 1; retried == strings.HasPrefix(d.RoutingKey, "order.") {
					t.Fatalf("try %d has routing key %q", seen[d.MessageId], d.RoutingKey)
				}
				if seen[d.MessageId] < tries {
					rig.Check(t, "reject", d.Reject(false))
				} else {
					rig.Check(t, "ack", d.Ack(false))
				}
			}
			for i, shard := range sidecar.Shards(t, "orders") {
				if shard.Published != want[i] {
					t.Errorf("shard %d got %d, not %d", i, shard.Published, want[i])
				}
			}
			if keyless := sidecar.Status(t).Queues[0].Keyless; keyless != 0 {
				t.Errorf("%d had no key", keyless)
			}
		})
	}
}
