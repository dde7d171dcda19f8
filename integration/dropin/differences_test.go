package dropin_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// Each subtest shows the row of docs/compatibility.md that it is named after.
func TestDocumentedDifferences(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: `- {queue: ^orders, key: "header:key", shards: 2, prefetch: 5, order: key}`})
	row := func(name string, show func(s *site, app *client, queue string)) {
		t.Run(name, func(t *testing.T) {
			s := &site{T: t, backend: "classic", vhost: vhost, sidecar: sidecar, order: "key"}
			show(s, s.app(), "orders-"+name)
		})
	}
	row("global-qos", func(s *site, app *client, queue string) {
		s.declareSharded(app, queue, nil)
		app.declare("plain", nil)
		app.must(&wire.BasicQos{PrefetchCount: 2, Global: true})
		for _, name := range []string{queue, "plain"} {
			app.publishMany("", name, 3)
			app.consume(name)
			app.take(2)
			app.awaitCounts(name, 1, 1)
		}
	})
	row("get-while-exclusive", func(s *site, app *client, queue string) {
		s.declareSharded(app, queue, nil)
		app.must(&wire.BasicQos{PrefetchCount: 1})
		app.must(&wire.BasicConsume{Queue: queue, Exclusive: true})
		app.publishMany("", queue, 2)
		app.take(1)
		app.cast(&wire.BasicGet{Queue: queue})
		app.refused(wire.AccessRefused)
	})
}
