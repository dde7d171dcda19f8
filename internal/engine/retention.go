package engine

import (
	"cmp"
	"context"
	"fmt"
	"time"

	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// A group is warned about once its backlog is this near a limit.
const retentionWarningPercent = 80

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

// watchRetention warns while there is still time to catch up.
func (q *Queue) watchRetention(ctx context.Context) error {
	l := q.Layout()
	if l.Generation.Backend != routing.Stream && l.Old == nil {
		q.vhost.resolve(problemRetention, q.name)
		return nil
	}
	for _, group := range q.Groups() {
		for _, g := range q.ownStreams(l, group) {
			positions, err := q.vhost.streams.Positions(ctx, *g, Position(l, g, group))
			if err != nil {
				return err
			}
			for shard, position := range positions {
				if nearRetention(q.maxAge(l, g), position, time.Now()) {
					q.vhost.raise(problemRetention, q.name,
						fmt.Sprintf("retention will soon remove messages of %q that group %q has not read", g.ShardName(shard), group),
						"add consumers, or raise the stream's max-age and max-length-bytes with a broker policy")
					return nil
				}
			}
		}
	}
	q.vhost.resolve(problemRetention, q.name)
	return nil
}

// maxAge is how long a stream keeps messages, or 0 when no such limit is known.
func (q *Queue) maxAge(l *layout.Layout, g *routing.Generation) time.Duration {
	switch byPolicy := q.shardPolicies.Load().maxAge; {
	case byPolicy > 0:
		return byPolicy
	case g.Backend != routing.Stream:
		return streamSettings(routing.StreamSettings{}, l.Arguments).MaxAge
	case g.Stream.MaxAge == 0 && g.Stream.MaxBytes == 0 && !g.Attached && !g.Bare():
		return streambackend.DefaultMaxAge
	}
	return g.Stream.MaxAge
}

func nearRetention(maxAge time.Duration, p streambackend.Position, now time.Time) bool {
	if p.Backlog == 0 {
		return false
	}
	if maxAge > 0 && now.Sub(p.NextTime) > maxAge/100*retentionWarningPercent {
		return true
	}
	// Once a stream has lost its start, its length shows how much it keeps.
	return p.First > 0 && p.Backlog*100 > (p.End-p.First)*retentionWarningPercent
}
