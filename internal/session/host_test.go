package session

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestHostIsStuckWhileAConnectionsLockIsHeld(t *testing.T) {
	t.Parallel()
	s, c := &Host{}, &connection{}
	s.connections.Store(c, nil)
	c.mu.Lock()
	go s.WatchLocks(t.Context())
	if err := s.Stuck(); err != nil {
		t.Errorf("at once: %v", err)
	}
	rig.Eventually(t, "it is stuck", func() bool { return s.Stuck() != nil })
	c.mu.Unlock()
	rig.Eventually(t, "it has recovered", func() bool { return s.Stuck() == nil })
}
