package engine

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const exchangeTypeMemory = time.Minute

// inspect declares passively. Only a queue that is surely absent is ErrGone:
// the broker has the same code for one whose node is down.
func (v *VHost) inspect(ctx context.Context, name string) (queue amqp.Queue, err error) {
	err = v.topology.Do(ctx, func(channel *amqp.Channel) (err error) {
		queue, err = channel.QueueDeclarePassive(name, false, false, false, false, nil)
		return err
	})
	var refusal *wire.Error
	if errors.As(err, &refusal) && refusal.Code == wire.NotFound {
		if strings.HasPrefix(refusal.Text, "NOT_FOUND - no queue") {
			return queue, backend.ErrGone
		}
		return queue, errors.New(refusal.Text)
	}
	return queue, err
}

func (v *VHost) checkExchange(ctx context.Context, name string, spec *layout.Spec) error {
	if spec.ExchangeType != "" {
		return nil
	}
	err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.ExchangeDeclarePassive(name, amqp.ExchangeFanout, false, false, false, false, nil)
	})
	if wire.HasCode(err, wire.NotFound) {
		return backend.ErrGone
	}
	if client := v.engine.management.IfReachable(ctx); err == nil && client != nil {
		exchange, err := client.Exchange(ctx, v.name, name)
		spec.ExchangeType = exchange.Type
		return err
	}
	if err == nil {
		spec.ExchangeType, err = v.exchangeType(ctx, name)
	}
	return err
}

var currentType = regexp.MustCompile(`inequivalent arg 'type' .* but current is '*([^' ]+)'*$`)

// exchangeType reads an exchange's type from the refusal of a declare that can
// create nothing. Topic permissions hold only where the type is known.
func (v *VHost) exchangeType(ctx context.Context, name string) (string, error) {
	err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.ExchangeDeclare(name, amqp.ExchangeFanout, true, false, false, false, amqp.Table{"alternate-exchange": int64(0)})
	})
	var refusal *wire.Error
	if !errors.As(err, &refusal) || refusal.Code != wire.PreconditionFailed {
		return "", err
	}
	if match := currentType.FindStringSubmatch(refusal.Text); match != nil {
		return match[1], nil
	}
	if strings.Contains(refusal.Text, "inequivalent arg") && !strings.Contains(refusal.Text, "inequivalent arg 'type'") {
		return amqp.ExchangeFanout, nil
	}
	return "", fmt.Errorf("cannot tell the exchange's type; set `management`: %s", refusal.Text)
}

// pluginShards lists the sharding plugin's queues of an exchange. AMQP alone
// shows only the node of first, the queue that the plugin answered with.
func (v *VHost) pluginShards(ctx context.Context, name, first string) ([]string, error) {
	if client := v.engine.management.IfReachable(ctx); client != nil {
		return client.PluginShards(ctx, v.name, name)
	}
	v.raise(problemPluginNodes, name, "only the plugin's shards on one node were found: any on other nodes are NOT read",
		"set `management`; they are then added without a restart of the apps")
	var shards []string
	for len(shards) < routing.MaxShards {
		shard := strings.TrimSuffix(first, "0") + strconv.Itoa(len(shards))
		if _, err := v.inspect(ctx, shard); errors.Is(err, backend.ErrGone) {
			break
		} else if err != nil {
			return nil, err
		}
		shards = append(shards, shard)
	}
	return shards, nil
}

type knownType struct {
	present bool
	at      time.Time
}

// HasExchangeType reports whether the broker knows a type of exchange.
func (v *VHost) HasExchangeType(ctx context.Context, kind string) (bool, error) {
	v.mu.Lock()
	known := v.exchangeTypes[kind]
	v.mu.Unlock()
	if time.Since(known.at) < exchangeTypeMemory {
		return known.present, nil
	}
	present, err := v.topology.HasExchangeType(ctx, kind)
	if err == nil {
		v.mu.Lock()
		v.exchangeTypes[kind] = knownType{present, time.Now()}
		v.mu.Unlock()
	}
	return present, err
}
