package reconcile

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestPaceOf(t *testing.T) {
	const none, usual = layout.Unlimited, layout.ExternalPrefetch
	for name, c := range map[string]struct {
		Forwarder
		want Pace
	}{
		"no limits":                   {Forwarder{Allowance: none}, Pace{false, widePrefetch}},
		"full with no length limit":   {Forwarder{Allowance: none, OutOfRoom: true}, Pace{false, widePrefetch}},
		"a wide limit":                {Forwarder{Allowance: 5000}, Pace{false, usual}},
		"a very wide limit":           {Forwarder{Allowance: 50_000}, Pace{false, widePrefetch}},
		"a wide limit that is met":    {Forwarder{Allowance: 5000, OutOfRoom: true, HasConsumers: true}, Pace{true, usual}},
		"a tight limit, no consumer":  {Forwarder{Allowance: 100}, Pace{true, 64}},
		"a tight limit and consumers": {Forwarder{Allowance: 1, HasConsumers: true}, Pace{false, 1}},
		"a TTL and a backlog":         {Forwarder{Allowance: none, Expires: true}, Pace{true, widePrefetch}},
		"a TTL and consumers":         {Forwarder{Allowance: none, Expires: true, HasConsumers: true}, Pace{false, widePrefetch}},
		"a TTL and new messages":      {Forwarder{Allowance: 100, Expires: true, CaughtUp: true}, Pace{false, 64}},
	} {
		l := sharded("0a", routing.Classic)
		expect(t, name, PaceOf(l, c.Forwarder), c.want)
		l.Kind, l.Inlets = routing.KindExchange, []string{"internal"}
		expect(t, name+", resting with no real queue", PaceOf(l, c.Forwarder).Rests, false)
	}
}

// keyHost notes the key of each reader that a group opens. Its readers close at once.
type keyHost struct {
	consumerpool.Host
	backend.Reader
	keys    []string
	open    *consumerpool.Subscription
	closing bool
}

func (*keyHost) Added(*consumerpool.ShardSet) {}
func (*keyHost) ClaimChanged()                {}
func (h *keyHost) Close(uint64)               { h.closing = true }

func (h *keyHost) Open(s *consumerpool.Subscription) backend.Reader {
	h.keys, h.open = append(h.keys, s.Shard().Set.Key.String()), s
	return h
}

func TestForwarderFollowsANewKey(t *testing.T) {
	host := &keyHost{}
	group := consumerpool.NewGroup(consumerpool.Settings{Self: "a", HandoverTimeout: time.Second}, host)
	group.Attach(&consumerpool.Consumer{})
	follow := func(l *layout.Layout) {
		group.Follow(ForwarderPlan(l, Pace{Prefetch: layout.ExternalPrefetch}, false))
		group.Sets()[0].Assign([]consumerpool.Assignment{{Owner: "a"}})
		group.Advance(start)
		if host.closing {
			host.closing = false
			host.open.Closed(false, start)
			group.Advance(start)
		}
		host.open.Subscribed()
	}
	header, err := routing.ParseKeySource("header:buyer")
	if err != nil {
		t.Fatal(err)
	}
	l := sharded("0a", routing.Classic)
	follow(l)
	l.Generation = generation("0b", routing.Quorum)
	follow(l)
	expect(t, "readers after a change that keeps the key", len(host.keys), 1)
	l.Generation.ID, l.Generation.Key = "0c", routing.Key{header}
	follow(l)
	expect(t, "readers after a new key", len(host.keys), 2)
	expect(t, "the last reader's key", host.keys[len(host.keys)-1], l.Generation.Key.String())
}
