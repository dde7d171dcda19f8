package mainjob_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestManyQueuesShareFewConnections(t *testing.T) {
	t.Parallel()
	const queues, limit = 20, 20
	eachBackend(t, func(t *testing.T, backend string) {
		_, sidecar := start(t, `- {queue: ^q, key: "header:key", shards: 1, backend: %s}`, backend)
		app, histories := sidecar.Dial(t), make([]traffic.History, queues)
		for i := range histories {
			name := "q" + strconv.Itoa(i)
			rig.DeclareQueue(t, app, name, nil)
			histories[i].Consume(t, app, traffic.ConsumerOptions{Queue: name, Prefetch: 10})
			histories[i].NewPublisher(t, app, traffic.PublisherOptions{Queue: name}).Publish(t, 5)
		}
		for i := range histories {
			histories[i].AwaitAll(t)
			histories[i].Check(t)
		}
		var roles []string
		rig.Eventually(t, "the broker lists the readers", func() bool {
			roles = sidecar.BrokerConnections(t)
			return slices.ContainsFunc(roles, func(role string) bool { return strings.HasPrefix(role, "readers") || role == "stream reader" })
		})
		if len(roles) > limit {
			t.Errorf("%d connections: %q", len(roles), roles)
		}
	})
}

func TestAnAppHoldsAsManyAsItsPrefetchAllows(t *testing.T) {
	t.Parallel()
	const messages = 1500
	eachBackend(t, func(t *testing.T, backend string) {
		_, sidecar := start(t, `- {queue: ^q$, key: "header:key", shards: 2, order: key, backend: %s}`, backend)
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, "q", nil)
		var history traffic.History
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "q", Keys: 1}).Publish(t, messages)
		consumer := history.Consume(t, app, traffic.ConsumerOptions{Queue: "q", Prefetch: -1, Paused: true})
		rig.Eventually(t, fmt.Sprint(messages, " are held"), func() bool { return consumer.Held() == messages })
		consumer.Resume()
		history.AwaitAll(t)
		history.Check(t)
	})
}

func TestOtherKeysPassAStuckOneWithMoreThanAWindowWaiting(t *testing.T) {
	t.Parallel()
	const stuck, others = 1200, 20
	eachBackend(t, func(t *testing.T, backend string) {
		_, sidecar := start(t, `- {queue: ^q$, key: "header:key", shards: 1, order: strict, backend: %s}`, backend)
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, "q", nil)
		var history traffic.History
		keyOf := func(seq int) string { return strconv.Itoa(max(0, seq-stuck+1)) }
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "q", KeyOf: keyOf}).Publish(t, stuck+others)
		consumer := history.Consume(t, app, traffic.ConsumerOptions{Queue: "q", Prefetch: 100, Paused: true})
		rig.Eventually(t, "each key has a message at the app", func() bool { return consumer.Held() > others })
		consumer.Resume()
		history.AwaitAll(t)
		history.Check(t)
	})
}
