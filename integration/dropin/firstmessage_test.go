package dropin_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// The inlet's forwarder starts just as the take-over's reader leaves, and must not
// sleep through a standby's 200 ms then. A few slow rounds may be the machine's.
func TestANewQueuesFirstMessageWaitsForNoPoll(t *testing.T) {
	rig.OnlyLong(t, "it depends on the machine's speed")
	t.Parallel()
	const prompt, rounds, excused = 170 * time.Millisecond, 20, 4
	app := newSite(t, "classic").app()
	var slow []time.Duration
	for round := range rounds {
		queue := fmt.Sprint("orders-", round)
		app.declare(queue, nil)
		declared := time.Now()
		app.must(&wire.QueueBind{Queue: queue, Exchange: "amq.direct", RoutingKey: queue})
		app.consume(queue)
		app.publishMany("amq.direct", queue, 1)
		app.work(1)
		if took := time.Since(declared); took > prompt {
			slow = append(slow, took)
		}
	}
	if len(slow) > excused {
		t.Errorf("%d of %d first messages were slow: %v", len(slow), rounds, slow)
	}
}
