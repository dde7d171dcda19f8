package queue

import (
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// Every hand-over counts as a delivery of all that was prefetched, and the
	// broker's own ways to say "no limit" drop or reorder messages.
	deliveryLimit = math.MaxInt32
	// consumerTimeout, in milliseconds, is about 25 days: the broker's clock
	// also runs for messages that only wait in a sidecar.
	consumerTimeout         = math.MaxInt32
	consumerTimeoutArgument = "x-consumer-timeout"
)

var (
	// neverInherited are the settings of the queue as a whole, which the sidecars
	// apply, and those that are the shard's own business.
	neverInherited = []string{
		"x-message-ttl", "x-max-length", "x-max-length-bytes", "x-overflow", "x-expires", "x-delivery-limit", consumerTimeoutArgument,
		"x-queue-type", "x-single-active-consumer", "x-queue-master-locator", "x-queue-mode", "x-queue-version",
		"x-max-age", "x-initial-cluster-size",
	}
	neverInheritedPrefixes = []string{"x-dead-letter-", "x-delayed-retry-", "x-max-in-memory-", "x-stream-"}

	classicOnly = []string{"x-max-priority"}
	quorumOnly  = []string{
		"x-queue-leader-locator", "x-quorum-initial-group-size", "x-quorum-target-group-size", "x-consumer-disconnected-timeout",
	}
)

// shardArguments derives a shard's queue arguments from the app's.
func shardArguments(app wire.Table, kind routing.Backend) wire.Table {
	foreign := quorumOnly
	if kind == routing.Quorum {
		foreign = classicOnly
	}
	inherited := app.Filter(func(field []byte) bool {
		name := string(field)
		hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		return !slices.Contains(neverInherited, name) && !slices.Contains(foreign, name) && !slices.ContainsFunc(neverInheritedPrefixes, hasPrefix)
	})
	return append(inherited, storeArguments(kind)...).Append("x-single-active-consumer", wire.Bool(true))
}

// spreadOverNodes keeps the broker from putting every shard on the node that the sidecar is connected to.
func spreadOverNodes(arguments wire.Table, kind routing.Backend, version rabbit.Version) wire.Table {
	locator, rule := "x-queue-leader-locator", "balanced"
	if kind == routing.Classic && !version.AtLeast(4, 0) {
		locator, rule = "x-queue-master-locator", "min-masters"
	}
	if _, chosen := arguments.Get(locator); chosen {
		return arguments
	}
	return arguments.Append(locator, wire.String(rule))
}

// readerArguments lift the consumer timeout of a quorum queue from RabbitMQ 4.3,
// whatever its policy says. Older brokers ignore them, and other queues refuse them.
func readerArguments(quorum bool) wire.Table {
	if !quorum {
		return nil
	}
	return wire.Table{}.Append(consumerTimeoutArgument, wire.Long(consumerTimeout))
}

func refusesTimeout(err error) bool {
	return errors.Is(rabbit.Typed(err), rabbit.ErrInvalidArgument)
}

// storeArguments are for a queue of ours that holds apps' messages. Whatever a
// broker policy removes from it goes to the dead queue, where a sidecar looks at it.
func storeArguments(kind routing.Backend) wire.Table {
	arguments := holdingArguments(kind).Append("x-dead-letter-exchange", wire.String(routing.DeadQueue))
	if kind == routing.Quorum {
		arguments = arguments.Append("x-dead-letter-strategy", wire.String("at-least-once"))
	}
	return arguments
}

// holdingArguments keep a queue from giving up on a message by itself, or holding one back.
func holdingArguments(kind routing.Backend) wire.Table {
	arguments := wire.Table{}.
		Append("x-queue-type", wire.String(string(kind))).
		Append("x-overflow", wire.String("reject-publish")).
		Append(consumerTimeoutArgument, wire.Long(consumerTimeout))
	if kind == routing.Quorum {
		arguments = arguments.Append("x-delivery-limit", wire.Long(deliveryLimit))
		// A policy's delayed retry would let later messages overtake what a reader hands
		// back. The lower of the two minimums counts, and 0 turns the delay off.
		arguments = arguments.Append("x-delayed-retry-min", wire.Long(0))
	}
	return arguments
}
