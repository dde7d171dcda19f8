package dropin_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// The inlet's forwarder starts just as the take-over's reader leaves, and must not
// sleep through a standby's 200 ms then. A stall of the machine only starts the count again.
func TestANewQueuesFirstMessageWaitsForNoPoll(t *testing.T) {
	if os.Getenv("TEST_LONG") != "1" {
		t.Skip("it depends on the machine's speed; set TEST_LONG=1")
	}
	t.Parallel()
	const prompt, wanted = 170 * time.Millisecond, 15
	app := newSite(t, "classic").app()
	var rounds, inARow int
	rig.Eventually(t, "several new queues in a row deliver promptly", func() bool {
		rounds++
		queue := fmt.Sprint("orders-", rounds)
		app.declare(queue, nil)
		declared := time.Now()
		app.must(&wire.QueueBind{Queue: queue, Exchange: "amq.direct", RoutingKey: queue})
		app.consume(queue)
		app.publishMany("amq.direct", queue, 1)
		app.work(1)
		if inARow++; time.Since(declared) > prompt {
			inARow = 0
		}
		return inARow == wanted
	})
}
