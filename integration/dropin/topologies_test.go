package dropin_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// topology is a seeded set of exchanges and bindings, with the publishes to try on it.
type topology struct {
	*rand.Rand
	declares  []wire.Method
	publishes []wire.Message
	// byPolicy gives x0 an alternate exchange by a broker policy.
	byPolicy, transactional bool
}

var topologyQueues = []string{"orders", "orders2", "audit", "plain"}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (g *topology) key(words ...string) string {
	parts := make([]string, g.IntN(4))
	for i := range parts {
		parts[i] = oneOf(g.Rand, words...)
	}
	return strings.Join(parts, ".")
}

func (g *topology) fields() (fields []any) {
	for _, name := range []string{"a", "b", "x-c"} {
		if g.IntN(2) == 0 {
			one := wire.Value{Type: 'd', Data: binary.BigEndian.AppendUint64(nil, math.Float64bits(1))}
			fields = append(fields, name, oneOf[any](g.Rand, "1", "1", "2", 1, 1, wire.Value{Type: 'b', Data: []byte{1}}, true, one, wire.Value{Type: 'V'}))
		}
	}
	return fields
}

func newTopology(seed uint64) *topology {
	g := &topology{Rand: rand.New(rand.NewPCG(seed, 0))}
	g.byPolicy, g.transactional = g.IntN(3) == 0, g.IntN(4) == 0
	const exchanges = 4
	name := func(i int) string { return fmt.Sprint("x", i) }
	kinds := []string{"topic", "direct", "headers", "fanout", "topic"}
	g.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
	for i := range exchanges {
		declare := &wire.ExchangeDeclare{Exchange: name(i), Type: kinds[i]}
		if g.IntN(3) == 0 {
			// One of these does not exist.
			declare.Arguments = table("alternate-exchange", name(g.IntN(exchanges+1)))
		}
		g.declares = append(g.declares, declare)
	}
	for range 10 {
		source := g.IntN(exchanges)
		key, arguments := g.key("a", "b", "*", "#", "#", ""), wire.Table(nil)
		if kinds[source] == "direct" {
			key = oneOf(g.Rand, "", "a", "b", "a.b")
		}
		if kinds[source] == "headers" {
			arguments = table(append(g.fields(), "x-match", oneOf(g.Rand, "all", "any", "all-with-x", "any-with-x"))...)
		}
		if g.IntN(4) == 0 {
			g.declares = append(g.declares, &wire.ExchangeBind{Source: name(source), Destination: name(g.IntN(exchanges)), RoutingKey: key, Arguments: arguments})
			continue
		}
		queue := oneOf(g.Rand, "orders", "orders", "orders", "orders2", "orders2", oneOf(g.Rand, topologyQueues...))
		g.declares = append(g.declares, &wire.QueueBind{Queue: queue, Exchange: name(source), RoutingKey: key, Arguments: arguments})
	}
	for number := range 300 {
		fields := g.fields()
		if g.IntN(100) == 0 {
			fields = append(fields, "CC", wire.Array(wire.String(g.key("a", "b"))))
		}
		// Most keys come once, so that their way is the table's choice alone. The rest test the order.
		key := oneOf(g.Rand, "hot", fmt.Sprint(number), fmt.Sprint(number), fmt.Sprint(number))
		g.publishes = append(g.publishes, keyed(name(g.IntN(2)), g.key("a", "a", "b", "b", "c", ""), key, number, withHeaders(fields...)))
	}
	return g
}

// run builds the topology, publishes, and returns what came back.
func (g *topology) run(vhost *rig.VHost, t *testing.T, url string) (returns []returned) {
	if g.byPolicy {
		rig.Check(t, "set a policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, "alternate", rabbithole.Policy{
			Pattern: "^x0$", ApplyTo: "exchanges", Definition: rabbithole.PolicyDefinition{"alternate-exchange": "x3"},
		})))
	}
	app := connect(t, url)
	for i := range 4 {
		app.must(&wire.ExchangeDelete{Exchange: fmt.Sprint("x", i)})
	}
	for _, declare := range g.declares {
		app.must(declare)
	}
	// Each run of publishes has a channel of its own, as one that has needed the inlet often stays there.
	for run := range slices.Chunk(g.publishes, 25) {
		for i := range run {
			// Order is promised within a channel.
			run[i].Body = bytes.Replace(run[i].Body, []byte("hot/"), fmt.Appendf(nil, "hot%s/", run[0].Body[len(run[0].Body)-4:]), 1)
		}
		app.closeChannel()
		app.reopen()
		app.confirming, app.published = false, 0
		if !g.transactional {
			app.publishConfirmed(run...)
			continue
		}
		app.must(wire.TxSelectID)
		for _, m := range run {
			app.publish(m)
		}
		app.must(wire.TxCommitID)
		app.sync()
	}
	if g.byPolicy {
		rig.Check(t, "remove the policy", rig.Done(vhost.Management.DeletePolicy(vhost.Name, "alternate")))
	}
	return app.returns
}

func summarise(deliveries []delivery) (lines []string) {
	for _, d := range deliveries {
		lines = append(lines, fmt.Sprintf("%s %q %q %t %v", d.Body, d.Exchange, d.RoutingKey, d.redelivered, slices.Sorted(maps.Keys(d.headers().Decoded()))))
	}
	return slices.Sorted(slices.Values(lines))
}

func TestFromGivesTheBrokersResults(t *testing.T) {
	t.Parallel()
	seeds := uint64(2)
	if rig.Long() {
		seeds = 40
	}
	for i, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			s, plain := newSite(t, backend, withFrom), rig.Shared(t).NewVHost(t)
			ours, theirs := map[string]*client{}, map[string]*client{}
			for _, queue := range topologyQueues {
				ours[queue], theirs[queue] = s.app(), connect(t, plain.URL())
				ours[queue].declare(queue, nil)
				ours[queue].consume(queue)
				theirs[queue].declare(queue, nil)
			}
			for seed := uint64(i) * seeds; seed < uint64(i+1)*seeds; seed++ {
				g := newTopology(seed)
				if want, got := g.run(plain, t, plain.URL()), g.run(s.vhost, t, s.sidecar.URL()); !slices.Equal(got, want) {
					t.Fatalf("seed %d: returned\n%v, want\n%v", seed, got, want)
				}
				for _, queue := range topologyQueues {
					count := int(theirs[queue].inspect(queue).Messages)
					theirs[queue].must(&wire.BasicConsume{Queue: queue, Tag: "all"})
					want := summarise(theirs[queue].work(count))
					theirs[queue].must(&wire.BasicCancel{Tag: "all"})
					got := ours[queue].work(count)
					checkOrder(t, got)
					ours[queue].awaitCounts(queue, 0, 1)
					if got := summarise(append(got, ours[queue].deliveries...)); !slices.Equal(got, want) {
						t.Fatalf("seed %d: %s got\n%q, want\n%q", seed, queue, got, want)
					}
				}
			}
			inflow := s.status("orders").Inflow
			t.Logf("%d went straight, and %d through the inlet", inflow.Straight, inflow.ViaInlet)
			if inflow.Straight == 0 {
				t.Error("the table was not put to the test")
			}
		})
	}
}
