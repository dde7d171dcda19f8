package upgrade_test

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestAPauseSaysThatAnOlderSidecarIgnoresIt(t *testing.T) {
	binary, vhost := buildRelease(t), rig.Shared(t).NewVHost(t)
	older := rig.StartSidecar(t, vhost, rig.SidecarOptions{Binary: binary, Policies: `[{queue: ^orders$, key: "header:key", shards: 2}]`})
	app := older.Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	var history traffic.History
	history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	publisher := history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"})
	publisher.Publish(t, 20)
	history.AwaitAll(t)

	result := rig.TryCLI(t, "pause", "orders", "--broker", vhost.URL(), "--patience", "1s")
	if result.Code != 1 || !strings.Contains(result.Stderr, "first release") {
		t.Errorf("pause: %+v", result)
	}
	// The notes do not take the queue out of service there.
	publisher.Publish(t, 20)
	history.AwaitAll(t)
	history.Check(t)
}
