package dropin_test

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// The publisher is deployed first, so the internal inlet is busy when the real queue takes its place.
func TestTheFirstDeclareOfAnExchangesQueueRepeatsNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "topic", Durable: true})
	var history traffic.History
	stop := history.NewPublisher(t, s.vhost.Dial(t), traffic.PublisherOptions{Exchange: "events", Window: 1000}).Start(t, 2000)
	history.Await(t, "the traffic flows", func(c traffic.Counts) bool { return c.Confirmed > 100 })
	app.declare("events", nil)
	rig.Check(t, "publish", stop())
	history.Consume(t, s.sidecar.Dial(t), traffic.ConsumerOptions{Queue: "events"})
	history.AwaitAll(t)
	app.awaitCounts("events", 0, 1)
	history.Check(t)
	history.CheckNoRepeats(t)

	rig.Eventually(t, "the real queue has the binding, and no other exchange of ours leads to it", func() bool {
		bindings, err := s.vhost.Management.ListQueueBindings(s.vhost.Name, "events")
		rig.Check(t, "list the bindings", err)
		var sources []string
		for _, b := range bindings {
			sources = append(sources, b.Source)
		}
		return strings.Join(sources, "") == "events"
	})
}
