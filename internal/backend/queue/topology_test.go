package queue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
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
		rig.Check(t, "declare again", b.topology.DeclareShards(ctx, b.g, mixed))
		rig.Check(t, "declare with other arguments", b.topology.DeclareShards(ctx, b.g, nil))
		if counts, err := b.topology.Count(ctx, names); !slices.Equal(counts, append(make([]Count, 9), Count{Messages: 3})) {
			t.Errorf("counted %v, %v", counts, err)
		}
		if n, err := b.topology.Purge(ctx, names); n != 3 || err != nil {
			t.Errorf("purged %d, %v", n, err)
		}
		b.fill(0, 0, 2, nil)
		for _, want := range []int{2, 0} {
			rig.Check(t, "delete exchanges", b.topology.DeleteExchanges(ctx, b.g))
			if n, err := b.topology.DeleteQueues(ctx, names); n != want || err != nil {
				t.Errorf("deleted %d, %v", n, err)
			}
		}
		if _, err := b.topology.Count(ctx, names); !errors.Is(err, backend.ErrGone) || !wire.HasCode(err, wire.NotFound) {
			t.Errorf("after the delete: %v", err)
		}
	})
}

// Any member may take a step of a layout change, so several often take the same at once.
func TestRivalsMakeAndRemoveTheSameShards(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := emptyBed(t, rig.Shared(t), generation(kind, 4, 1))
		together := func(what string, step func(*Topology) error) {
			var rivals errgroup.Group
			for range 3 {
				rivals.Go(func() error {
					topology := NewTopology(b.vhost.Dialer(), b.vhost.Name)
					defer topology.Close()
					return step(topology)
				})
			}
			rig.Check(t, what, rivals.Wait())
		}
		for range 3 {
			b.g.Base += "x"
			together("declare", func(topology *Topology) error { return topology.DeclareShards(t.Context(), b.g, nil) })
			b.fill(3, 0, 1, nil)
			together("delete", func(topology *Topology) error {
				_, err := topology.DeleteQueues(t.Context(), b.g.ShardNames())
				return err
			})
			for _, name := range b.g.ShardNames() {
				if _, err := b.topology.Count(t.Context(), []string{name}); !errors.Is(err, backend.ErrGone) {
					t.Errorf("%s after the delete: %v", name, err)
				}
			}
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
	if _, err := b.topology.DeleteQueues(brief, names); err == nil {
		t.Fatal("deleted out of turn")
	}
	b.topology.turnPatience = fencePoll
	if n, err := b.topology.DeleteQueues(t.Context(), names); n != 2 || err != nil {
		t.Errorf("deleted %d, %v", n, err)
	}
}

func TestHasExchangeType(t *testing.T) {
	t.Parallel()
	b := emptyBed(t, rig.Shared(t), routing.Generation{})
	for kind, want := range map[string]bool{"topic": true, "x-no-such-type": false} {
		if got, err := b.topology.HasExchangeType(t.Context(), kind); got != want || err != nil {
			t.Errorf("%s: %v, %v", kind, got, err)
		}
	}
}

func TestTopologyGivesUpWithItsContextAndRecovers(t *testing.T) {
	t.Parallel()
	b := emptyBed(t, rig.Shared(t), generation(routing.Classic, 2, 1))
	dialer, relay := b.relayedDialer()
	dialer.Heartbeat = time.Hour
	topology := NewTopology(dialer, b.vhost.Name)
	defer topology.Close()
	for _, stage := range []string{"connecting", "connected"} {
		relay.Silence()
		brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if err := topology.DeclareShards(brief, b.g, nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: %v", stage, err)
		}
		cancel()
		relay.Heal()
		rig.Check(t, "declare", topology.DeclareShards(t.Context(), b.g, nil))
	}
}

func TestStepsGoOnAfterALostConnection(t *testing.T) {
	t.Parallel()
	b := emptyBed(t, rig.Shared(t), routing.Generation{})
	dialer, relay := b.relayedDialer()
	topology := NewTopology(dialer, b.vhost.Name)
	defer topology.Close()
	done := make([]bool, 3*parallelChannels)
	cut := sync.OnceFunc(relay.Cut)
	rig.Check(t, "take the steps", topology.each(t.Context(), len(done), func(channel *amqp.Channel, i int) error {
		if i == len(done)/2 {
			cut()
		}
		err := channel.Qos(1, 0, false)
		done[i] = err == nil
		return err
	}))
	if slices.Contains(done, false) {
		t.Errorf("steps were left out: %v", done)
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
