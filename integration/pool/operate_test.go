package pool_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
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
