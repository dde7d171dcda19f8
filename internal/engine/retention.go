package engine

import (
	"cmp"

	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// streamSettings fills in what a policy leaves open from the arguments of an
// app's own stream, so that sharding it does not shorten its retention.
func streamSettings(s routing.StreamSettings, arguments wire.Table) routing.StreamSettings {
	if arguments.Text("x-queue-type") != string(routing.Stream) {
		return s
	}
	number := func(name string) int64 {
		n, _ := arguments.Integer(name)
		return max(0, n)
	}
	// The broker has refused the declare of an age that cannot be read.
	age, _ := routing.ParseAge(arguments.Text("x-max-age"))
	s.MaxAge = cmp.Or(s.MaxAge, age)
	s.MaxBytes = cmp.Or(s.MaxBytes, number("x-max-length-bytes"))
	s.SegmentBytes = cmp.Or(s.SegmentBytes, number("x-stream-max-segment-size-bytes"))
	s.FilterBytes = cmp.Or(s.FilterBytes, int(number("x-stream-filter-size-bytes")))
	s.Replicas = cmp.Or(s.Replicas, int(number("x-initial-cluster-size")))
	s.LeaderLocator = cmp.Or(s.LeaderLocator, arguments.Text("x-queue-leader-locator"))
	return s
}
