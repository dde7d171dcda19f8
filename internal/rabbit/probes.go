package rabbit

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// AMQP has no way to ask about rights, limits or features. So each probe here makes a
// request that changes nothing, and learns the answer from how the broker refuses it.

func probeName() string { return routing.Prefix + "probe." + rand.Text() }

// alone runs work on a connection of its own, for a refusal that closes the connection.
func (t *Topology) alone(ctx context.Context, work func(*Channel) error) error {
	probe := NewTopology(t.dialer, t.vhost)
	defer probe.Close()
	return probe.Do(ctx, work)
}

// HasExchangeType reports whether the broker knows a type of exchange.
func (t *Topology) HasExchangeType(ctx context.Context, kind string) (bool, error) {
	name := probeName()
	err := t.alone(ctx, func(channel *Channel) error {
		if err := channel.raw.ExchangeDeclare(name, kind, false, true, false, false, nil); err != nil {
			return err
		}
		return channel.raw.ExchangeDelete(name, false, false)
	})
	if errors.Is(err, errNoExchangeType) {
		return false, nil
	}
	return err == nil, err
}

var currentType = regexp.MustCompile(`inequivalent arg 'type' .* but current is '*([^' ]+)'*$`)

// ExchangeType reads an exchange's type from the refusal of a declare that can create nothing.
func (t *Topology) ExchangeType(ctx context.Context, name string) (string, error) {
	err := t.Do(ctx, func(channel *Channel) error {
		return channel.raw.ExchangeDeclare(name, wire.Fanout, true, false, false, false, amqp.Table{"alternate-exchange": int64(0)})
	})
	reply, refused := errors.AsType[*wire.Error](err)
	if !refused || reply.Code != wire.PreconditionFailed {
		return "", err
	}
	if match := currentType.FindStringSubmatch(reply.Text); match != nil {
		return match[1], nil
	}
	if strings.Contains(reply.Text, "inequivalent arg") && !strings.Contains(reply.Text, "inequivalent arg 'type'") {
		return wire.Fanout, nil
	}
	return "", fmt.Errorf("cannot tell the exchange's type; set `management`: %s", reply.Text)
}

// CheckMayBind binds a queue to an exchange that does not exist. The broker checks the rights first.
func (t *Topology) CheckMayBind(ctx context.Context, queue string) error {
	err := t.Bind(ctx, Binding{Exchange: routing.Prefix + "checks-the-right-to-bind", To: queue})
	if wire.HasCode(err, wire.NotFound) {
		return nil
	}
	return err
}

// MayPublishAs reports whether the account may publish with this user_id: its own, or any
// if it has the impersonator tag. It needs an exchange that the account may write to.
func (t *Topology) MayPublishAs(ctx context.Context, user, exchange string) bool {
	err := t.Do(ctx, func(channel *Channel) error {
		if err := channel.raw.Tx(); err != nil {
			return err
		}
		return cmp.Or(channel.raw.PublishWithContext(ctx, exchange, "", false, false, amqp.Publishing{UserId: user}), channel.raw.TxRollback())
	})
	return err == nil
}

// PermitsGlobalQos reports whether the broker honours a channel's shared prefetch. One that
// denies it, as RabbitMQ 4.3 does, takes it for each consumer's own. It needs a stream
// that the account may read, since a stream refuses a consumer under a shared prefetch.
func (t *Topology) PermitsGlobalQos(ctx context.Context, stream string) (bool, error) {
	err := t.alone(ctx, func(channel *Channel) error {
		const global = true
		if err := cmp.Or(channel.raw.Qos(1, 0, false), channel.raw.Qos(1, 0, global)); err != nil {
			return err
		}
		_, err := channel.raw.Consume(stream, "shardproxy checks for global qos", false, false, false, false, nil)
		return err
	})
	if wire.HasCode(err, wire.NotImplemented) {
		return true, nil
	}
	return false, err
}

var timeoutUsed = regexp.MustCompile(`Timeout value used: (\d+) ms`)

// ConsumerTimeout holds one message of a stream unacked, and reads the timeout from the
// broker's complaint. So it takes that long, and where there is no timeout it ends with ctx.
func (t *Topology) ConsumerTimeout(ctx context.Context, stream string) (time.Duration, error) {
	connection, err := t.dialer.Connect(ctx, t.vhost, "learning the consumer timeout")
	if err != nil {
		return 0, err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Shutdown)()
	channel, err := connection.Channel()
	if err != nil {
		return 0, err
	}
	const tag = "shardproxy overstays on purpose, to learn the consumer timeout"
	deliveries, err := channel.ConsumeStream(stream, tag, "last", 1)
	if err != nil {
		return 0, err
	}
	for range deliveries {
	}
	// The deliveries also end when the stream is deleted, and the channel then stays open.
	channel.Close()
	if reason := <-channel.closes; reason != nil {
		if used := timeoutUsed.FindStringSubmatch(reason.Reason); used != nil {
			return time.ParseDuration(used[1] + "ms")
		}
	}
	return 0, errors.New("the consumer ended for another reason")
}

// CheckRoom returns the broker's refusal if its limits do not allow the account so
// many more channels, and the vhost so many more queues.
func (t *Topology) CheckRoom(ctx context.Context, channels, queues int) error {
	connection, err := t.dialer.Connect(ctx, t.vhost, "check of limits")
	if err != nil {
		return err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Abort)()
	var channel *Channel
	for opened := 0; opened < max(1, channels-1) && err == nil; opened++ {
		channel, err = connection.Channel()
	}
	prefix := probeName() + "."
	var declared []string
	for len(declared) < queues && err == nil {
		declared = append(declared, prefix+strconv.Itoa(len(declared)))
		err = channel.DeclareExclusive(declared[len(declared)-1])
	}
	for i := 0; i < len(declared) && err == nil; i++ {
		// They would go with the connection, but not at once.
		err = channel.DeleteQueue(declared[i])
	}
	if err == nil && channels > 1 {
		// The broker counts channels in the background, so the last one comes after the slower work.
		_, err = connection.Channel()
	}
	if ReachedLimit(err) == "" {
		// Any other failure says nothing about the limits.
		return nil
	}
	return Typed(err)
}

// Permission is one of the three rights that an account can have on a name.
type Permission string

// The permissions.
const (
	Configure Permission = "configure"
	Write     Permission = "write"
	Read      Permission = "read"
)

// Allows reports whether the account has a right. The broker refuses each of these requests in
// any case, but only after it has checked the right. That works with every kind of authentication.
func (c *Connection) Allows(permission Permission, name string) (bool, error) {
	const invalid, absent = "shardproxy doctor checks a right", routing.Prefix + "doctor.absent"
	channel, err := c.Channel()
	if err != nil {
		return false, err
	}
	defer channel.Close()
	switch permission {
	case Configure:
		_, err = channel.DeclareQueue(name, true, wire.Table{}.Append("x-expires", wire.String(invalid)))
	case Write:
		err = channel.Bind(Binding{Exchange: absent, To: name})
	case Read:
		_, err = channel.raw.Consume(name, "", false, false, false, false, amqp.Table{"x-priority": invalid})
	}
	reply, refused := errors.AsType[*wire.Error](Typed(err))
	if !refused {
		return true, err
	}
	return reply.Code != wire.AccessRefused || strings.Contains(reply.Text, absent), nil
}
