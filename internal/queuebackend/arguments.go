package queuebackend

import (
	"math"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/wire"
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
	neverInherited = []string{
		"x-expires", "x-queue-type", "x-single-active-consumer", "x-delivery-limit", consumerTimeoutArgument,
		"x-queue-master-locator", "x-max-age", "x-initial-cluster-size",
	}
	classicOnly = []string{"x-max-priority", "x-queue-mode", "x-queue-version"}
	quorumOnly  = []string{
		"x-dead-letter-strategy", "x-max-in-memory-length", "x-max-in-memory-bytes", "x-queue-leader-locator",
		"x-quorum-initial-group-size", "x-quorum-target-group-size",
	}
)

// shardArguments derives a shard's queue arguments from the app's.
func shardArguments(app wire.Table, g routing.Generation, shard int) wire.Table {
	foreign := quorumOnly
	if g.Backend == routing.Quorum {
		foreign = classicOnly
	}
	arguments := app.Filter(func(field []byte) bool {
		name := string(field)
		return !slices.Contains(neverInherited, name) && !slices.Contains(foreign, name) && !strings.HasPrefix(name, "x-stream-")
	})
	for _, name := range []string{"x-max-length", "x-max-length-bytes"} {
		if limit, set := arguments.Integer(name); set && limit >= 0 {
			arguments = arguments.With(name, wire.Long(share(limit, g, shard)))
		}
	}
	if g.Backend == routing.Quorum {
		if arguments.Text("x-overflow") == "reject-publish-dlx" {
			// A quorum queue would drop its oldest messages in place of this.
			arguments = arguments.With("x-overflow", wire.String("reject-publish"))
		}
		arguments = arguments.Append("x-delivery-limit", wire.Long(deliveryLimit))
	}
	return arguments.
		Append("x-queue-type", wire.String(string(g.Backend))).
		Append("x-single-active-consumer", wire.Bool(true)).
		Append(consumerTimeoutArgument, wire.Long(consumerTimeout))
}

// share is a shard's part of limit, by weight and rounded up.
func share(limit int64, g routing.Generation, shard int) int64 {
	weight, total := int64(1), int64(g.Shards)
	if len(g.Weights) > 0 {
		weight, total = int64(g.Weights[shard]), 0
		for _, each := range g.Weights {
			total += int64(each)
		}
	}
	return max(1, limit/total*weight+(limit%total*weight+total-1)/total)
}
