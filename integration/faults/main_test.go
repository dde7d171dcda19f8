// Package faults_test holds the sidecar to its promises while the broker fails.
package faults_test

import (
	"fmt"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const queue = "orders"

var backends = []string{"classic", "quorum", "stream"}

func eachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) { test(t, backend) })
	}
}

// policy takes further keys as YAML.
func policy(backend string, shards int, more string) string {
	return fmt.Sprintf(`- {queue: ^%s$, key: "header:key", arguments: {}, backend: %s, shards: %d, %s}`, queue, backend, shards, more)
}

// effort is the scenario's own figure with TEST_LONG=1.
func effort(usual, long int) int {
	if rig.Long() {
		return long
	}
	return usual
}

// TestOneNode shares a private node among the tests that disturb one.
func TestOneNode(t *testing.T) {
	t.Parallel()
	node := rig.StartNode(t, rig.Options{})
	t.Run("memory alarm", func(t *testing.T) { testAlarm(t, node, memoryAlarm) })
	if !rig.Long() {
		return
	}
	t.Run("disk alarm", func(t *testing.T) { testAlarm(t, node, diskAlarm) })
	t.Run("maintenance", func(t *testing.T) { testMaintenance(t, node) })
	t.Run("placement over restarts", func(t *testing.T) { testPlacement(t, node) })
}

// scoped names the backend in failures, where one fault hits all backends at once.
type scoped struct {
	*testing.T
	backend string
}

func (s scoped) Errorf(format string, args ...any) {
	s.Helper()
	s.T.Errorf(s.backend+": "+format, args...)
}

func (s scoped) Fatalf(format string, args ...any) {
	s.Helper()
	s.T.Fatalf(s.backend+": "+format, args...)
}
