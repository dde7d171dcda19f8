package dropin_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// Some of the deadlines pass while the lock's record is on its way to the log.
func TestInterruptedExclusiveConsumeLeavesNoLock(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.declareSharded(s.app(), "orders", nil)
	cfg, err := config.FromArgs("--broker", s.vhost.URL(), "--management", s.vhost.Broker.ManagementURL)
	rig.Check(t, "settings", err)
	vhost := control.Open(sharded.NewMember(cfg, slog.New(slog.DiscardHandler)), cfg.Brokers[0].VHost)
	defer vhost.Close()
	log := vhost.Log
	rig.Check(t, "register", log.Register(t.Context()))
	q := vhost.Queue("orders")

	for patience := 50 * time.Microsecond; patience < rig.Patience; patience *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		_, err = q.Consumers.Subscribe(ctx, consume.Subscription{Exclusive: true, Mailbox: &consume.Mailbox{Arrived: func() {}}})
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
