package faults_test

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

func deleteQueue(t *testing.T, vhost *rig.VHost, name string) {
	rig.Check(t, "delete "+name, rig.Done(vhost.Management.DeleteQueue(vhost.Name, name)))
}

// publishUntilConfirmed connects again after each failure, as an app would,
// until a round of all keys is confirmed.
func publishUntilConfirmed(t *testing.T, history *traffic.History, url string, options traffic.PublisherOptions) {
	const keys = 64
	rig.Eventually(t, "publishes are confirmed again", func() bool {
		app := rig.Dial(t, url)
		defer app.Close()
		publisher, before := history.NewPublisher(t, app, options), history.Counts().Confirmed
		return publisher.Send(keys) == nil && publisher.Flush() == nil && history.Counts().Confirmed == before+keys
	})
}

func TestADeletedShardIsMadeAgain(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		vhost, options := rig.Shared(t).NewVHost(t), traffic.PublisherOptions{Queue: queue}
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policy(backend, 3, "")})
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, queue, nil)
		shards := sidecar.Shards(t, queue)
		var history traffic.History

		// With no consumer, only a publish can notice.
		deleteQueue(t, vhost, shards[0].Name)
		publishUntilConfirmed(t, &history, sidecar.URL(), options)

		history.Consume(t, app, traffic.ConsumerOptions{Queue: queue})
		publisher := history.NewPublisher(t, sidecar.Dial(t), options)
		publisher.Publish(t, 500)
		history.AwaitConfirmed(t)
		deleteQueue(t, vhost, shards[1].Name)
		// These may fail, but not be confirmed and lost.
		if publisher.Send(64) == nil {
			_ = publisher.Flush()
		}
		publishUntilConfirmed(t, &history, sidecar.URL(), options)
		history.AwaitConfirmed(t)
		history.CheckUnderFaults(t)
	})
}

func TestADeletedInletIsMadeAgain(t *testing.T) {
	t.Parallel()
	for kind, options := range map[string]traffic.PublisherOptions{"queue": {Queue: queue}, "exchange": {Exchange: queue}} {
		t.Run(kind, func(t *testing.T) {
			vhost := rig.Shared(t).NewVHost(t)
			sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: strings.Replace(policy("classic", 3, ""), "queue", kind, 1)})
			app := sidecar.Dial(t)
			if kind == "exchange" {
				rig.Check(t, "declare", rig.Channel(t, app).ExchangeDeclare(queue, routing.ModulusHash, true, false, false, false, nil))
			}
			rig.DeclareQueue(t, app, queue, nil)
			var history traffic.History
			history.Consume(t, app, traffic.ConsumerOptions{Queue: queue})
			outsider := history.NewPublisher(t, vhost.Dial(t), options)
			outsider.Publish(t, 100)
			history.AwaitAll(t)

			inlet := findInlet(t, vhost)
			deleteQueue(t, vhost, inlet)
			history.NewPublisher(t, app, options).Publish(t, 100)
			rig.Eventually(t, "the inlet is back and bound", func() bool {
				bindings, _ := vhost.Management.ListQueueBindings(vhost.Name, inlet)
				return len(bindings) == map[string]int{"queue": 1, "exchange": 2}[kind] && findInlet(t, vhost) == inlet
			})
			outsider.Publish(t, 100)
			history.AwaitAll(t)
			history.Check(t)
		})
	}
}

func findInlet(t *testing.T, vhost *rig.VHost) string {
	queues, err := vhost.Management.ListQueuesIn(vhost.Name)
	rig.Check(t, "list the queues", err)
	for _, q := range queues {
		if q.Name == queue || strings.HasSuffix(q.Name, "-inlet") {
			return q.Name
		}
	}
	return ""
}
