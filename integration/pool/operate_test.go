package pool_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/admin/operate"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestALoanIsShownPausedAndParked(t *testing.T) {
	t.Parallel()
	l := newPool(t, "classic", 1).lend(nil, nil)
	command := func(args ...string) string { return rig.CLI(t, append(args, "--config", l.holder.ConfigFile)...) }
	rig.Eventually(t, "the status names the borrower's consumer", func() bool {
		return slices.ContainsFunc(l.holder.Status(t).Queues[0].Stuck, func(m status.Message) bool {
			return m.Key == "lent" && m.Consumer != "" && rig.NameOf(m.Member) == l.borrower.Name
		})
	})

	l.holder.send("lent", "lent")
	if text := command("park", queue, "--key", "lent", "--patience", "40s"); !strings.Contains(text, "Parked 3.") {
		t.Fatalf("park printed:\n%s", text)
	}
	command("pause", queue, "--key", "lent", "--patience", "40s")
	l.othersFlow(l.borrower)

	// The key goes on although the borrower's app never answers.
	acked := l.Counts().Acked
	command("resume", queue, "--key", "lent")
	l.awaitAcked(max(acked, 20) + 1)
}

func TestABacklogThatIsSetAsideIsParkedInOrder(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		for _, attended := range []bool{true, false}[:sized(1, 2)] {
			p := newPool(t, backend, 1)
			s := p.setAside()
			s.ofKey.Publish(t, 10)
			if !attended {
				s.hung.Abandon()
			}
			command := func(args ...string) string { return rig.CLI(t, append(args, "--config", s.first.ConfigFile)...) }
			var look operate.Look
			rig.Check(t, "peek", json.Unmarshal([]byte(command("peek", queue, "--key", stuckKey, "--limit", "3", "--depth", "10", "--patience", "25s", "--json")), &look))
			if len(look.Messages) != 3 || !bytes.Contains(look.Messages[2].BodyStart, []byte(`"seq":2}`)) {
				t.Errorf("the look: %+v", look)
			}
			if text := command("park", queue, "--key", stuckKey, "--patience", "25s"); !strings.Contains(text, fmt.Sprintf("Parked %d.", behind+11)) {
				t.Fatalf("park printed:\n%s", text)
			}

			var seen journal
			s.first.consume(traffic.ConsumerOptions{Prefetch: 1, Decide: seen.ack})
			command("dlq", "replay", queue)
			rig.Eventually(t, "all are back", func() bool { return len(seen.all()) >= behind+11 })
			for i, d := range seen.all() {
				if d.Seq != i {
					t.Fatalf("%v came in place %d", d.Message, i)
				}
			}
		}
	})
}

func TestAPausedKeyIsSetAsideAndIsNoFault(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	p := newPool(t, "classic", 1)
	p.common["memory"] = smallMemory
	m := p.start()
	rig.CLI(t, "pause", queue, "--key", stuckKey, "--config", m.ConfigFile)
	m.awaitStatus("the pause shows", func(pool status.Pool) bool { return len(pool.Queues[0].Pauses) == 1 })
	m.consume(traffic.ConsumerOptions{})
	p.NewPublisher(t, m.app, traffic.PublisherOptions{Queue: queue, Size: 1000, KeyOf: func(int) string { return stuckKey }}).Publish(t, behind)
	m.send(numbered(20)...)
	p.awaitAcked(20)
	m.awaitStatus("the side queue shows as paused", func(pool status.Pool) bool {
		q := pool.Queues[0]
		return len(q.SetAside) > 0 && q.Health == status.HealthPaused && q.Lag == behind && q.Advice == nil && len(pool.Problems) == 0
	})
	rig.CLI(t, "resume", queue, "--key", stuckKey, "--config", m.ConfigFile)
	p.finishWithoutRepeats()
}
