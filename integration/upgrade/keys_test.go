package upgrade_test

import (
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestNewKeysWaitForTheLastOlderSidecar(t *testing.T) {
	binary := buildRelease(t)
	// An older sidecar is found in the control log when it has published, and else by the management API.
	for _, witness := range []string{"log", "management"} {
		t.Run(witness, func(t *testing.T) {
			t.Parallel()
			vhost := rig.Shared(t).NewVHost(t)
			const policies = `[{queue: "^(early|late)$", key: "json:id", shards: 2, arguments: {}}, {queue: ^words$, key: "routing-key:2", arguments: {}}]`
			older := rig.StartSidecar(t, vhost, rig.SidecarOptions{Binary: binary, Policies: `[{queue: ^early$, key: "json:id", shards: 2}]`})
			olderApp := older.Dial(t)
			rig.DeclareQueue(t, olderApp, "early", nil)
			send := func(queue string) {
				channel := rig.Channel(t, olderApp)
				rig.Check(t, "confirm", channel.Confirm(false))
				confirms := channel.NotifyPublish(make(chan amqp.Confirmation, 1))
				rig.Check(t, "publish", channel.PublishWithContext(t.Context(), "", queue, false, false, amqp.Publishing{Body: []byte(`{"id":1}`)}))
				if !rig.Receive(t, confirms).Ack {
					t.Fatal("the older sidecar nacks")
				}
			}
			management, settings := vhost.Management.Endpoint, map[string]any{"gossip": "off"}
			if witness == "log" {
				management, settings["management"] = "off", nil
				send("early")
			}
			reshard := func(queue, key string) rig.Result {
				return rig.TryCLI(t, "reshard", queue, "--broker", vhost.URL(), "--management", management, "--key", key, "--dry-run")
			}
			rig.Eventually(t, "a new kind of key is refused", func() bool { return strings.Contains(reshard("early", "json:/id").Stderr, "upgrade them first") })

			current := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policies, Settings: settings})
			rig.DeclareQueue(t, current.Dial(t), "late", nil)
			_, err := rig.Channel(t, current.Dial(t)).QueueDeclare("words", true, false, false, false, nil)
			if err == nil || !strings.Contains(err.Error(), "upgrade them first") {
				t.Errorf("a first use with a new kind of key: %v", err)
			}
			rig.Eventually(t, "the older sidecar reads the new layout", func() bool { return len(older.Shards(t, "late")) == 2 })
			send("late")
			if !older.Ready() || strings.Contains(current.Log(), "policy-differs") {
				t.Errorf("the pool is unwell:\n%s", current.Log())
			}

			older.Kill()
			rig.Eventually(t, "the key can be upgraded", func() bool { return strings.Contains(reshard("late", "json:id").Stdout, "now also reads gzip") })
			rig.DeclareQueue(t, current.Dial(t), "words", nil)
			if len(current.Shards(t, "words")) != 8 {
				t.Error("the refused queue has no shards")
			}
		})
	}
}
