package clients_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

// These share a private broker, for its log and its TLS listeners.
func TestOnAPrivateBroker(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	node := rig.StartNode(t, rig.Options{
		TLS: true, Plugins: []string{"rabbitmq_auth_mechanism_ssl"},
		Config: strings.Join([]string{
			"auth_mechanisms.1 = PLAIN", "auth_mechanisms.2 = EXTERNAL", "ssl_cert_login_from = common_name",
			"ssl_options.fail_if_no_peer_cert = true",
		}, "\n"),
	})
	t.Run("careless clients disturb no bystander", func(t *testing.T) { testCarelessClients(t, node) })
	t.Run("TLS", func(t *testing.T) { testTLS(t, node) })
}

// fragile is a socket that can drop in the middle of a write.
type fragile struct {
	net.Conn
	// left is how many more bytes go through, once it is above 0.
	left atomic.Int64
}

func (f *fragile) Write(data []byte) (int, error) {
	if left := f.left.Load(); left > 0 && f.left.Add(-int64(len(data))) <= 0 {
		_, _ = f.Conn.Write(data[:left])
		_ = f.Close()
		return 0, net.ErrClosed
	}
	return f.Conn.Write(data)
}

// misbehave closes channels, has the broker close them, does both at once, and
// at last drops its socket within a publish.
func misbehave(url string, random *rand.Rand) error {
	socket := &fragile{}
	connection, err := amqp.DialConfig(url, amqp.Config{Dial: func(network, address string) (_ net.Conn, err error) {
		socket.Conn, err = net.Dial(network, address)
		return socket, err
	}})
	if err != nil {
		return err
	}
	defer socket.Close()
	targets := []string{"noise-classic", "noise-stream", "nowhere"}
	message := amqp.Publishing{Body: make([]byte, 200)}
	for range 8 {
		channel, err := connection.Channel()
		if err != nil {
			return err
		}
		target := targets[random.IntN(len(targets))]
		_ = channel.Publish("", target, false, false, message)
		switch random.IntN(4) {
		case 0:
			_, err := channel.QueueDeclarePassive("missing", false, false, false, false, nil)
			if refusal, _ := err.(*amqp.Error); refusal == nil || refusal.Code != amqp.NotFound { //nolint:errorlint // The client never wraps it.
				return fmt.Errorf("a passive declare gave %w, want 404", err)
			}
		case 1:
			closed := channel.NotifyClose(make(chan *amqp.Error, 1))
			_ = channel.Publish("missing", "", false, false, message)
			_ = channel.Publish("", target, false, false, message)
			<-closed
		case 2:
			_, _ = channel.Consume(targets[random.IntN(2)], "", false, false, false, true, nil)
		}
		_ = channel.Close()
	}
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	socket.left.Store(1 + random.Int64N(int64(len(message.Body))))
	if channel.Publish("", targets[random.IntN(len(targets))], false, false, message) == nil {
		return fmt.Errorf("the publish got through")
	}
	return nil
}

func testCarelessClients(t *testing.T, node *rig.Node) {
	vhost := node.NewVHost(t)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: `
- {queue: stream$, order: none, shards: 2, backend: stream}
- {queue: ^(orders|noise-classic)$, key: "header:key", shards: 2}`})
	bystander := sidecar.Dial(t)
	for _, queue := range []string{"orders", "noise-classic", "noise-stream"} {
		rig.DeclareQueue(t, bystander, queue, nil)
	}
	var history traffic.History
	consumer := history.Consume(t, bystander, traffic.ConsumerOptions{Queue: "orders"})
	stop := history.NewPublisher(t, bystander, traffic.PublisherOptions{Queue: "orders"}).Start(t, 200)
	history.Await(t, "the first acks", func(c traffic.Counts) bool { return c.Acked > 0 })

	careless := vhost.NewUser(t, ".*", ".*", ".*")
	var crowd sync.WaitGroup
	for client := range uint64(50) {
		crowd.Go(func() {
			if err := misbehave(sidecar.URLAs(careless), rand.New(rand.NewPCG(client, 0))); err != nil {
				t.Errorf("client %d: %v", client, err)
			}
		})
	}
	crowd.Wait()
	rig.Check(t, "the bystander's publisher", stop())
	history.AwaitAll(t)
	history.Check(t)
	history.CheckNoRepeats(t)
	if consumer.Channel.IsClosed() {
		t.Error("the bystander lost its channel")
	}
	rig.Eventually(t, "the crowd's channels are gone", func() bool {
		return !strings.Contains(node.Ctl(t, "list_channels", "user"), careless.Name)
	})
	contains(t, node.Log(), "no exchange 'missing'")
	if line := regexp.MustCompile(`.*(channel_error|unexpected_frame|frame_error|command_invalid).*`).FindString(node.Log()); line != "" {
		t.Errorf("the broker saw a protocol error: %s", line)
	}
}

// The client expands a multiple ack over the tags that it covers, so one that
// covered too much would show as an ack in place of a nack.
func TestConfirmsOfACrowdWithOneFullShard(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	const connections, publishes, limit = 130, 24, 800
	vhost := rig.Shared(t).NewVHost(t)
	// A sidecar keeps the shards under any limit that it knows of, so this one must be hidden from it.
	rig.Check(t, "set a policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, "limit",
		rabbithole.Policy{Pattern: `^shardproxy\.q\.`, ApplyTo: "queues", Definition: map[string]any{"max-length": limit}})))
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: fmt.Sprintf(`- {queue: orders, key: "header:key", shards: %d, arguments: {}}`, shards),
		Settings: map[string]any{"management": "off"},
	})
	setUp := sidecar.Dial(t)
	rig.DeclareQueue(t, setUp, "plain", nil)
	rig.DeclareQueue(t, setUp, "orders", nil)
	var history traffic.History
	history.NewPublisher(t, setUp, traffic.PublisherOptions{Queue: "orders", KeyOf: func(int) string { return "full" }}).Publish(t, limit)
	placement := (&routing.Generation{Shards: shards}).Placement()

	var crowd sync.WaitGroup
	for client := range connections {
		channel, confirming := rig.Channel(t, sidecar.Dial(t)), client%2 == 0
		confirms := channel.NotifyPublish(make(chan amqp.Confirmation, 2*publishes))
		if confirming {
			rig.Check(t, "confirm.select", channel.Confirm(false))
		}
		crowd.Go(func() {
			var want []amqp.Confirmation
			for i := range publishes {
				queue, key := []string{"orders", "orders", "plain"}[i%3], strconv.Itoa(client*publishes+i)
				if err := channel.Publish("", queue, false, false, amqp.Publishing{Headers: amqp.Table{"key": key}}); err != nil {
					t.Errorf("client %d: %v", client, err)
				}
				if confirming {
					want = append(want, amqp.Confirmation{DeliveryTag: uint64(i + 1), Ack: queue == "plain" || placement.Shard(key) != placement.Shard("full")})
				}
			}
			for _, expected := range want {
				select {
				case got := <-confirms:
					if got != expected {
						t.Errorf("client %d: got %+v, want %+v", client, got, expected)
					}
				case <-time.After(rig.Patience):
					t.Errorf("client %d: tag %d was never resolved", client, expected.DeliveryTag)
					return
				}
			}
			if _, err := channel.QueueDeclarePassive("plain", true, false, false, false, nil); err != nil || len(confirms) > 0 {
				t.Errorf("client %d: %d more confirms, error %v", client, len(confirms), err)
			}
		})
	}
	crowd.Wait()
}
