package mainjob_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// tour uses every class of method on plain names, and writes down what it sees.
func tour(t *testing.T, connection *amqp.Connection) (seen []string) {
	note := func(values ...any) { seen = append(seen, fmt.Sprintf("%+v", values)) }
	noteDelivery := func(d amqp.Delivery) {
		note(d.DeliveryTag, d.Redelivered, d.Exchange, d.RoutingKey, d.Headers, len(d.Body), d.MessageCount)
	}
	channel := rig.Channel(t, connection)
	returns, cancels := channel.NotifyReturn(make(chan amqp.Return, 1)), channel.NotifyCancel(make(chan string, 1))
	note(channel.ExchangeDeclare("front", "topic", false, false, false, false, nil))
	note(channel.ExchangeDeclare("back", "fanout", false, false, false, true, nil))
	note(channel.ExchangeBind("back", "a.*", "front", false, nil))
	note(channel.QueueDeclare("plain", true, false, false, false, nil))
	note(channel.QueueBind("", "", "back", true, nil), channel.Flow(true), channel.Confirm(false))
	for _, size := range []int{0, 10, 1 << 20} {
		confirm, err := channel.PublishWithDeferredConfirm("front", "a.b", true, false,
			amqp.Publishing{Headers: amqp.Table{"n": int16(7)}, Body: bytes.Repeat([]byte{1}, size)})
		note(err, confirm.DeliveryTag, confirm.Wait())
	}
	note(channel.Publish("front", "nowhere", true, false, amqp.Publishing{}), rig.Receive(t, returns).ReplyText)
	got, _, err := channel.Get("plain", false)
	noteDelivery(got)
	note(err, got.Reject(true), channel.Qos(2, 0, false))
	deliveries, err := channel.Consume("plain", "tag", false, false, false, false, nil)
	note(err)
	noteDelivery(rig.Receive(t, deliveries))
	noteDelivery(rig.Receive(t, deliveries))
	note(channel.Recover(true)) //nolint:staticcheck // Apps still call it, and the broker answers.
	noteDelivery(rig.Receive(t, deliveries))
	noteDelivery(rig.Receive(t, deliveries))
	note(channel.Ack(0, true))
	noteDelivery(rig.Receive(t, deliveries))

	transactional := rig.Channel(t, connection)
	note(transactional.QueueDeclare("other", true, false, false, false, nil))
	note(transactional.Tx(), transactional.Publish("", "other", false, false, amqp.Publishing{}), transactional.TxRollback())
	note(transactional.Publish("", "other", false, false, amqp.Publishing{}), transactional.TxCommit())
	note(transactional.QueuePurge("other", false))
	note(transactional.QueueUnbind("plain", "", "back", nil), transactional.ExchangeUnbind("back", "a.*", "front", false, nil))
	note(transactional.QueueDelete("plain", false, false, false))
	note(rig.Receive(t, cancels), transactional.ExchangeDelete("back", false, false), transactional.Confirm(false))

	closes := channel.NotifyClose(make(chan *amqp.Error, 1))
	note(channel.Ack(99, false), rig.Receive(t, closes))
	_, err = rig.Channel(t, connection).QueueDeclarePassive("absent", true, false, false, false, nil)
	note(err, rig.Channel(t, connection).Flow(false))
	return seen
}

func TestRelayAnswersAsTheBrokerDoes(t *testing.T) {
	vhost, sidecar := start(t, ordersPolicy, "classic")
	other := rig.Shared(t).NewVHost(t)
	direct, relayed := tour(t, other.Dial(t)), tour(t, sidecar.Dial(t))
	for i := range direct {
		if want := strings.ReplaceAll(direct[i], other.Name, vhost.Name); relayed[i] != want {
			t.Errorf("step %d:\n got %s\nwant %s", i, relayed[i], want)
		}
	}
}

func TestLoginsAreTheBrokersToDecide(t *testing.T) {
	vhost, sidecar := start(t, ordersPolicy, "classic")
	user := vhost.NewUser(t, ".*", ".*", ".*")
	for name, config := range map[string]amqp.Config{
		"PLAIN":          {SASL: []amqp.Authentication{&amqp.PlainAuth{Username: user.Name, Password: user.Password}}},
		"AMQPLAIN":       {SASL: []amqp.Authentication{&amqp.AMQPlainAuth{Username: user.Name, Password: user.Password}}},
		"wrong password": {SASL: []amqp.Authentication{&amqp.PlainAuth{Username: user.Name, Password: "wrong"}}},
		"wrong vhost":    {Vhost: "absent"},
		"small frames":   {FrameSize: 8192, ChannelMax: 1},
	} {
		outcomes := make([]string, 2)
		for i, url := range []string{vhost.URL(), sidecar.URL()} {
			connection, err := amqp.DialConfig(url, config)
			if err == nil {
				rig.DeclareQueue(t, connection, []string{"plain", "orders"}[i], nil)
				err = connection.Close()
			}
			outcomes[i] = fmt.Sprint(err)
		}
		if outcomes[0] != outcomes[1] {
			t.Errorf("%s: the broker says %s, the sidecar %s", name, outcomes[0], outcomes[1])
		}
	}
	if strings.Contains(sidecar.Log(), user.Password) {
		t.Error("the log shows a password")
	}
}

func TestBrokersCloseReasonReachesTheApp(t *testing.T) {
	vhost, sidecar := start(t, ordersPolicy, "classic")
	user := vhost.NewUser(t, ".*", ".*", ".*")
	closes := rig.Dial(t, sidecar.URLAs(user)).NotifyClose(make(chan *amqp.Error, 1))
	// The broker can close only the connections that it lists, and lists them a moment after they open.
	rig.Eventually(t, "the broker lists the connection", func() bool {
		listed, err := vhost.Management.ListConnectionsOfUser(user.Name)
		return err == nil && len(listed) == 1
	})
	rig.Check(t, "close the user's connections", rig.Done(vhost.Management.CloseAllConnectionsOfUser(user.Name)))
	if reason := rig.Receive(t, closes); reason.Code != amqp.ConnectionForced || !strings.Contains(reason.Reason, "management") {
		t.Errorf("closed with %v", reason)
	}
}

// On a stream, the app's traffic never reaches its connection to the broker,
// and a busy client sends no heartbeats of its own.
func TestHeartbeatsHoldOnBothSidesAndCatchASilentBroker(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	link := rig.NewRelay(t, vhost.Broker.Address)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: fmt.Sprintf(ordersPolicy, "stream"), Settings: map[string]any{"broker": vhost.URLAt(link.Addr())},
	})
	dial := func() (*amqp.Connection, chan *amqp.Error) {
		connection, err := amqp.DialConfig(sidecar.URL(), amqp.Config{Heartbeat: 2 * time.Second})
		rig.Check(t, "dial", err)
		t.Cleanup(func() { _ = connection.Close() })
		return connection, connection.NotifyClose(make(chan *amqp.Error, 1))
	}
	idle, idleCloses := dial()
	busy, _ := dial()
	rig.DeclareQueue(t, busy, "orders", nil)
	var history traffic.History
	const perSecond, fourHeartbeats = 20, 8
	stop := history.NewPublisher(t, busy, traffic.PublisherOptions{Queue: "orders"}).Start(t, perSecond)
	history.Await(t, "four heartbeats' worth", func(c traffic.Counts) bool { return c.Confirmed > perSecond*fourHeartbeats })
	rig.Check(t, "publish", stop())
	rig.DeclareQueue(t, idle, "plain", nil)
	rig.DeclareQueue(t, busy, "plain", nil)

	link.Silence()
	if reason := rig.Receive(t, idleCloses); reason.Code != amqp.ConnectionForced {
		t.Errorf("closed with %v", reason)
	}
}

func TestBrokerAddressesAreTriedInTurn(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	first, second := rig.NewRelay(t, vhost.Broker.Address), rig.NewRelay(t, vhost.Broker.Address)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: fmt.Sprintf(ordersPolicy, "quorum"),
		Settings: map[string]any{"broker": []string{vhost.URLAt(rig.FreeAddress(t)), vhost.URLAt(first.Addr()), vhost.URLAt(second.Addr())}},
	})
	var history traffic.History
	app := sidecar.Dial(t)
	closes := app.NotifyClose(make(chan *amqp.Error, 1))
	rig.DeclareQueue(t, app, "orders", nil)
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 100)
	first.Refuse()
	_ = rig.Receive(t, closes)

	app = sidecar.Dial(t)
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 100)
	history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	history.AwaitAll(t)
	history.Check(t)
}

func TestBrokerThatIsDownAtStartIsRetriedAndLoggedOnce(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	link := rig.NewRelay(t, vhost.Broker.Address)
	link.Refuse()
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{NoWait: true, Settings: map[string]any{"broker": vhost.URLAt(link.Addr())}})
	rig.Eventually(t, "several tries", func() bool { return link.Accepted() >= 4 })
	if sidecar.Ready() {
		t.Error("ready without a broker")
	}
	link.Heal()
	sidecar.AwaitReady(t)
	warnings := slices.DeleteFunc(strings.Split(sidecar.Log(), "\n"), func(line string) bool { return !strings.Contains(line, "WARN") })
	if len(warnings) != 1 || !strings.Contains(warnings[0], "trying again") || !strings.Contains(warnings[0], link.Addr()) {
		t.Errorf("warnings: %q", warnings)
	}
}
