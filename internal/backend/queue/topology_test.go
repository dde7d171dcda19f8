package queue

import (
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestShardsFromDeclareToDelete(t *testing.T) {
	var mixed wire.Table
	for name, value := range map[string]wire.Value{
		"x-expires": wire.Long(1), "x-queue-type": wire.String("stream"), "x-max-age": wire.String("1D"),
		"x-stream-max-segment-size-bytes": wire.Long(1 << 20), "x-initial-cluster-size": wire.Long(1),
		"x-max-priority": wire.Long(3), "x-queue-mode": wire.String("lazy"), "x-queue-version": wire.Long(2),
		"x-dead-letter-strategy": wire.String("at-most-once"), "x-quorum-initial-group-size": wire.Long(1),
		"x-max-in-memory-length": wire.Long(0), "x-queue-leader-locator": wire.String("balanced"), "x-max-length": wire.Long(1000),
	} {
		mixed = mixed.Append(name, value)
	}
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 10, 1), mixed)
		ctx, names := t.Context(), b.g.ShardNames()
		b.fill(9, 0, 3, nil)
		rig.Check(t, "declare again", b.backend.Make(ctx, &b.g, mixed))
		rig.Check(t, "declare with other arguments", b.backend.Make(ctx, &b.g, nil))
		b.expectBacklogs(append(make([]backend.Backlog, 9), backend.Backlog{Messages: 3}))
		_, err := b.backend.Purge(ctx, b.shards(), nil)
		rig.Check(t, "purge", err)
		b.expectBacklogs(make([]backend.Backlog, 10))
		b.fill(0, 0, 2, nil)
		for range 2 {
			rig.Check(t, "cut", b.backend.Cut(ctx, &b.g))
			rig.Check(t, "delete", b.backend.Delete(ctx, &b.g))
			b.expectGone()
		}
		if _, err := b.topology.Inspect(ctx, names[0]); !errors.Is(err, rabbit.ErrNoQueue) || !wire.HasCode(err, wire.NotFound) {
			t.Errorf("after the delete: %v", err)
		}
	})
}

// Any member may take a step of a layout change, so several often take the same at once.
func TestRivalsMakeAndRemoveTheSameShards(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := emptyBed(t, rig.Shared(t), generation(kind, 4, 1))
		together := func(what string, step func(*Backend) error) {
			var rivals errgroup.Group
			for range 3 {
				rivals.Go(func() error {
					return step(b.newBackend(b.vhost.Dialer()))
				})
			}
			rig.Check(t, what, rivals.Wait())
		}
		for range 3 {
			b.g.Base += "x"
			together("declare", func(rival *Backend) error { return rival.Make(t.Context(), &b.g, nil) })
			b.fill(3, 0, 1, nil)
			together("delete", func(rival *Backend) error { return rival.Delete(t.Context(), &b.g) })
			b.expectGone()
		}
	})
}

func TestDeletesWaitForARivalButNotForALeak(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Classic, 1, 1), nil)
	names := b.g.ShardNames()
	b.fill(0, 0, 2, nil)
	_, err := rig.Channel(t, b.vhost.Dial(t)).QueueDeclare(deleteFenceName(names[0]), false, false, true, false, nil)
	rig.Check(t, "take the fence", err)
	brief, cancel := context.WithTimeout(t.Context(), 3*fencePoll)
	defer cancel()
	if err := b.backend.Delete(brief, &b.g); err == nil {
		t.Fatal("deleted out of turn")
	}
	b.expectBacklogs([]backend.Backlog{{Messages: 2}})
	b.backend.turnPatience = fencePoll
	rig.Check(t, "delete", b.backend.Delete(t.Context(), &b.g))
	b.expectGone()
}

func TestTopologyGivesUpWithItsContextAndRecovers(t *testing.T) {
	t.Parallel()
	b := emptyBed(t, rig.Shared(t), generation(routing.Classic, 2, 1))
	dialer, relay := b.relayedDialer()
	dialer.Heartbeat = time.Hour
	relayed := b.newBackend(dialer)
	for _, stage := range []string{"connecting", "connected"} {
		relay.Silence()
		brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if err := relayed.Make(brief, &b.g, nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: %v", stage, err)
		}
		cancel()
		relay.Heal()
		rig.Check(t, "declare", relayed.Make(t.Context(), &b.g, nil))
	}
}

func TestShardsGetNoneOfTheQueuesLimits(t *testing.T) {
	app := wire.Table{}.Append("x-max-priority", wire.Long(5))
	kept := []string{"x-message-ttl", "x-max-length", "x-max-length-bytes", "x-dead-letter-routing-key", "x-queue-version", "x-delayed-retry-min"}
	for _, name := range kept {
		app = app.Append(name, wire.Long(1))
	}
	app = app.Append("x-dead-letter-exchange", wire.String("dlx"))
	for kind, wantPriority := range map[routing.Backend]int64{routing.Classic: 5, routing.Quorum: 0} {
		arguments := shardArguments(app, kind)
		for _, name := range kept {
			if value, _ := arguments.Integer(name); value == 1 {
				t.Errorf("a %s shard inherits %s", kind, name)
			}
		}
		priority, _ := arguments.Integer("x-max-priority")
		if priority != wantPriority || arguments.Text("x-dead-letter-exchange") != routing.DeadQueue {
			t.Errorf("a %s shard gets %v", kind, arguments.Decoded())
		}
	}
}

func TestQueueOnAStoppedNodeIsNotGone(t *testing.T) {
	down := wire.Errorf(wire.NotFound, "home node 'rabbit@b' of durable queue 'q' in vhost '/' is down or inaccessible")
	if errors.Is(markGone(down), backend.ErrGone) {
		t.Error("its messages would be given up")
	}
}
