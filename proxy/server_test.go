package proxy

import (
	"context"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestServerIsStuckWhileAConnectionsLockIsHeld(t *testing.T) {
	t.Parallel()
	s, c := &Server{}, &connection{}
	s.ctx, s.cancel = context.WithCancel(t.Context())
	s.connections.Store(c, nil)
	c.mu.Lock()
	s.tasks.Go(s.watchLocks)
	defer s.tasks.Wait()
	defer s.cancel()
	if err := s.Stuck(); err != nil {
		t.Errorf("at once: %v", err)
	}
	rig.Eventually(t, "it is stuck", func() bool { return s.Stuck() != nil })
	c.mu.Unlock()
	rig.Eventually(t, "it has recovered", func() bool { return s.Stuck() == nil })
}
