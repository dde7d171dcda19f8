package mainjob_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// readmeFlags returns the flags of the README's command, but for its broker.
func readmeFlags(t *testing.T) []string {
	readme, err := os.ReadFile("../../README.md")
	rig.Check(t, "read the README", err)
	command := regexp.MustCompile(`(?m)^shardproxy run --broker \S+ (.*)$`).FindSubmatch(readme)
	if command == nil {
		t.Fatal("the README has no command")
	}
	return strings.Fields(string(command[1]))
}

// orderBook records the order in which handlers finish.
type orderBook struct {
	mu       sync.Mutex
	finished map[string][]int
	// flagged counts those of the total that came as redelivered.
	total, flagged int
}

// work handles each delivery on a goroutine of its own, as async frameworks do, and rejects every tenth.
func (b *orderBook) work(deliveries <-chan amqp.Delivery) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for d := range deliveries {
		handlers.Go(func() {
			number, _ := strconv.Atoi(string(d.Body))
			time.Sleep(time.Duration(number*7%5) * time.Millisecond)
			b.mu.Lock()
			key := fmt.Sprint(d.Headers["order-id"], d.Exchange, d.RoutingKey)
			b.finished[key], b.total = append(b.finished[key], number), b.total+1
			if d.Redelivered {
				b.flagged++
			}
			b.mu.Unlock()
			if number%10 == 9 {
				_ = d.Reject(false)
			} else {
				_ = d.Ack(false)
			}
		})
	}
}

func (b *orderBook) await(t *testing.T, total int) {
	t.Helper()
	rig.Eventually(t, fmt.Sprint(total, " are handled"), func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.total >= total
	})
}

// A topic exchange is bound to a quorum queue. Policies set its dead-lettering, and
// match every queue. Each pod has one consumer, whose user has rights on its own names only.
func TestTheREADMEsCommandRunsTheUsualSetUp(t *testing.T) {
	const pods, keys, messages = 3, 20, 600
	for backend, flags := range map[string][]string{"quorum": nil, "classic": {"--backend", "classic"}, "stream": {"--backend", "stream"}} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			vhost := rig.Shared(t).NewVHost(t)
			api, operator := vhost.Management, rig.Channel(t, vhost.Dial(t))
			rig.Check(t, "set a policy", rig.Done(api.PutPolicy(vhost.Name, "orders", rabbithole.Policy{
				Pattern: "^orders$", ApplyTo: "queues", Definition: map[string]any{"dead-letter-exchange": "dlx"},
			})))
			rig.Check(t, "set an operator policy", rig.Done(api.PutOperatorPolicy(vhost.Name, "all", rabbithole.OperatorPolicy{
				Pattern: ".*", ApplyTo: "queues", Definition: map[string]any{"delivery-limit": 3, "max-length": 1_000_000, "message-ttl": 86_400_000},
			})))
			rig.Check(t, "declare", operator.ExchangeDeclare("dlx", "fanout", true, false, false, false, nil))
			rig.DeclareQueue(t, vhost.Dial(t), "orders.dlq", nil)
			rig.Check(t, "bind", operator.QueueBind("orders.dlq", "", "dlx", false, nil))

			const own = "^(events|orders)$"
			user := vhost.NewUser(t, own, own, own)
			account := vhost.NewUser(t, `^shardproxy\.|^orders$`, `^shardproxy\.|^(orders|dlx|amq\.default)$`, `^shardproxy\.|^orders$`)
			book := &orderBook{finished: map[string][]int{}}
			type pod struct {
				*rig.Sidecar
				app     *amqp.Connection
				channel *amqp.Channel
				done    chan struct{}
			}
			start := func() pod {
				p := pod{done: make(chan struct{}), Sidecar: rig.StartSidecar(t, vhost, rig.SidecarOptions{
					Args: append(readmeFlags(t), flags...), Settings: map[string]any{"broker": vhost.URLAs(account)},
				})}
				p.app = rig.Dial(t, rig.URL(p.Address, user, vhost.Name))
				p.channel = rig.Channel(t, p.app)
				rig.Check(t, "declare", p.channel.ExchangeDeclare("events", "topic", true, false, false, false, nil))
				rig.DeclareQueue(t, p.app, "orders", amqp.Table{"x-queue-type": "quorum"})
				rig.Check(t, "bind", p.channel.QueueBind("orders", "order.#", "events", false, nil))
				rig.Check(t, "qos", p.channel.Qos(10, 0, false))
				deliveries, err := p.channel.Consume("orders", "worker", false, false, false, false, nil)
				rig.Check(t, "consume", err)
				go func() {
					defer close(p.done)
					book.work(deliveries)
				}()
				return p
			}
			var pool []pod
			for range pods {
				pool = append(pool, start())
			}
			publisher := rig.Channel(t, pool[0].app)
			for number := range messages {
				rig.Check(t, "publish", publisher.PublishWithContext(t.Context(), "events", "order.paid", false, false, amqp.Publishing{
					DeliveryMode: amqp.Persistent, Headers: amqp.Table{"order-id": int32(number / 3 % keys)}, Body: fmt.Append(nil, number),
				}))
			}
			// One pod is replaced while there is a backlog.
			book.await(t, messages/10)
			leaving := pool[pods-1]
			rig.Check(t, "cancel", leaving.channel.Cancel("worker", false))
			<-leaving.done
			rig.Check(t, "close", leaving.app.Close())
			leaving.Stop(t)
			start()
			book.await(t, messages)

			letters, err := operator.Consume("orders.dlq", "", true, false, false, false, nil)
			rig.Check(t, "consume", err)
			for range messages / 10 {
				select {
				case d := <-letters:
					if d.Headers["x-first-death-queue"] != "orders" || d.Headers["x-first-death-exchange"] != "events" || strings.Contains(fmt.Sprint(d.Headers), "shardproxy") {
						t.Fatalf("a dead letter has %v", d.Headers)
					}
				case <-time.After(rig.Patience):
					t.Fatal("a dead letter is missing")
				}
			}
			book.mu.Lock()
			defer book.mu.Unlock()
			for key := range keys {
				var want []int
				for number := range messages {
					if number/3%keys == key {
						want = append(want, number)
					}
				}
				if got := book.finished[fmt.Sprint(int32(key), "events", "order.paid")]; !slices.Equal(got, want) {
					t.Fatalf("key %d was handled as %v", key, got)
				}
			}
			// The pods start as the first messages come, so each shard's first can be on its way in a hand-over.
			if book.flagged > 8 {
				t.Errorf("%d came as redelivered", book.flagged)
			}
			if g := pool[0].Status(t).Queues[0].Generations; book.total != messages || len(g) != 1 || g[0].Backend != backend || len(g[0].Shards) != 8 {
				t.Errorf("%d were handled, on %+v", book.total, g)
			}
		})
	}
}
