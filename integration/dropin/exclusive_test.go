package dropin_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// Some of the deadlines pass while the lock's record is on its way to the log.
func TestInterruptedExclusiveConsumeLeavesNoLock(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.declareSharded(s.app(), "orders", nil)
	cfg, err := config.FromArgs("--broker", s.vhost.URL(), "--management", s.vhost.Broker.ManagementURL)
	rig.Check(t, "settings", err)
	member := engine.New(engine.Options{Config: cfg, Logger: slog.New(slog.DiscardHandler), Command: true})
	member.Start()
	defer member.Close(t.Context())
	log := member.Home().Log()
	rig.Check(t, "register", log.Register(t.Context()))
	q := member.Home().Queue("orders")

	for patience := 50 * time.Microsecond; patience < rig.Patience; patience *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		_, err = q.Subscribe(ctx, engine.Subscription{Exclusive: true, Cancelled: func() {}})
		if cancel(); err == nil {
			break
		}
		// This record changes nothing, and arrives after the lock.
		rig.Check(t, "append", log.Append(t.Context(), layout.Unlock{Queue: "orders", Writer: "nobody"}))
		rig.Eventually(t, "the lock is gone", func() bool { return q.Layout().Exclusive == "" })
	}
	if err != nil || q.Layout().Exclusive != log.Writer() {
		t.Errorf("with time enough, the lock is with %q: %v", q.Layout().Exclusive, err)
	}
}
