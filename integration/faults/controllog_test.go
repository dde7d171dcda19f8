package faults_test

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestABacklogOutlivesTheControlLog(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		t.Parallel()
		vhost := rig.Shared(t).NewVHost(t)
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policy(backend, 3, "")})
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, queue, nil)
		var history traffic.History
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: queue}).Publish(t, 300)
		rig.Check(t, "disconnect", app.Close())
		sidecar.Stop(t)

		deleteQueue(t, vhost, controllog.Name)
		listed := rig.CLI(t, "route", queue, "a", "--config", sidecar.ConfigFile)
		if !strings.Contains(listed, "the layout in the control log") {
			t.Errorf("a command does not know the shards:\n%s", listed)
		}
		sidecar.Restart(t)
		app = sidecar.Dial(t)
		rig.DeclareQueue(t, app, queue, nil)
		history.Consume(t, app, traffic.ConsumerOptions{Queue: queue})
		history.AwaitAll(t)
		history.Check(t)
	})
}

func TestAPoolWorksOnWhenTheControlLogIsDeleted(t *testing.T) {
	t.Parallel()
	vhost, options := rig.Shared(t).NewVHost(t), rig.SidecarOptions{Policies: policy("classic", 4, "")}
	first, second := rig.StartSidecar(t, vhost, options), rig.StartSidecar(t, vhost, options)
	rig.Check(t, "delete the exchange", rig.Done(vhost.Management.DeleteExchange(vhost.Name, controllog.Name)))
	rig.DeclareQueue(t, first.Dial(t), queue, nil)
	var history traffic.History
	publisher := history.NewPublisher(t, first.Dial(t), traffic.PublisherOptions{Queue: queue})
	publisher.Publish(t, 300)
	history.Consume(t, second.Dial(t), traffic.ConsumerOptions{Queue: queue})
	history.AwaitAll(t)

	deleteQueue(t, vhost, controllog.BackupName)
	deleteQueue(t, vhost, controllog.Name)
	third := rig.StartSidecar(t, vhost, options)
	publisher.Publish(t, 300)
	history.AwaitAll(t)
	rig.Eventually(t, "the newcomer learns of the queue", func() bool { return len(third.Shards(t, queue)) == 4 })
	history.Consume(t, third.Dial(t), traffic.ConsumerOptions{Queue: queue})
	rig.AwaitBalance(t, queue, second, third)
	publisher.Publish(t, 300)
	history.AwaitAll(t)
	history.Check(t)
}
