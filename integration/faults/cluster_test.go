package faults_test

import (
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/soak"
)

// TestCluster restarts three nodes in turn, and then runs a short soak. Each
// round ends with a check of coverage, and the whole with one of the history.
func TestCluster(t *testing.T) {
	rig.OnlyLong(t, "restarts each node of a cluster")
	t.Parallel()
	const seed, faults = 1, 5
	rounds := slices.Repeat(soak.RollingRestart(), 15)
	rounds = append(rounds, soak.Plan(seed, faults, soak.Kinds())...)
	summary := soak.Run(t, soak.StartCluster(t), soak.Options{Rounds: rounds, PerSecond: 200, Messages: 5000, StuckBacklog: soak.StuckBacklog, Progress: t.Output()})
	t.Logf("%+v", summary)
}
