package clients_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func TestRouteShowsTheLoggedLayout(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	route := func(broker string, flags ...string) string {
		return rig.CLI(t, append([]string{"route", "orders", "abcd", "--broker", broker, "--queue", "orders", "--key", "header:id"}, flags...)...)
	}
	contains(t, route(vhost.URL(), "--json"), `"source": "policy"`, `"shards": 8`)
	contains(t, route(vhost.URLAt(rig.FreeAddress(t))), "8 shards", "the control log could not be read")
	if queues, err := vhost.Management.ListQueuesIn(vhost.Name); err != nil || len(queues) > 0 {
		t.Errorf("route left queues %v, error %v", queues, err)
	}

	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: `- {queue: ^orders$, key: "header:key", shards: 3}`})
	app := sidecar.Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	var history traffic.History
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders", KeyOf: func(int) string { return "abcd" }}).Publish(t, 1)
	rig.Eventually(t, "a shard has the message", func() bool {
		for shard, count := range published(t, sidecar, "orders") {
			if count > 0 {
				contains(t, route(vhost.URL()), "3 shards by header:key", "the layout in the control log", fmt.Sprint("lands on shard ", shard))
				return true
			}
		}
		return false
	})
	contains(t, route(vhost.URL(), "--offline"), "8 shards by header:id")
}
