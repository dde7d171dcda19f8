package rabbit_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func relayedTopology(t *testing.T) (*rabbit.Topology, *rig.Relay) {
	vhost := rig.Shared(t).NewVHost(t)
	relay, dialer := rig.NewRelay(t, vhost.Broker.Address), vhost.Dialer()
	dialer.Endpoints[0].Address = relay.Addr()
	topology := rabbit.NewTopology(dialer, vhost.Name)
	t.Cleanup(topology.Close)
	return topology, relay
}

func TestHasExchangeType(t *testing.T) {
	t.Parallel()
	topology, _ := relayedTopology(t)
	for kind, want := range map[string]bool{"topic": true, "x-no-such-type": false} {
		if got, err := topology.HasExchangeType(t.Context(), kind); got != want || err != nil {
			t.Errorf("%s: %v, %v", kind, got, err)
		}
	}
}

func TestStepsGoOnAfterALostConnection(t *testing.T) {
	t.Parallel()
	topology, relay := relayedTopology(t)
	done := make([]bool, 3*rabbit.ParallelChannels)
	cut := sync.OnceFunc(relay.Cut)
	rig.Check(t, "take the steps", topology.Each(t.Context(), len(done), func(channel *rabbit.Channel, i int) error {
		if i == len(done)/2 {
			cut()
		}
		err := channel.SetPrefetch(1)
		done[i] = err == nil
		return err
	}))
	if slices.Contains(done, false) {
		t.Errorf("steps were left out: %v", done)
	}
}
