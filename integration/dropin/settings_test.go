package dropin_test

import (
	"fmt"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// restartWith replaces the site's sidecar. More is added to each of its policies.
func (s *site) restartWith(more string, settings map[string]any) {
	s.sidecar.Kill()
	policy := strings.ReplaceAll(fmt.Sprintf(policies, s.backend, s.order), "}", more+"}")
	s.sidecar = rig.StartSidecar(s, s.vhost, rig.SidecarOptions{Policies: policy, Settings: settings})
}

// blind restarts the sidecar with no management API, and its user's word that the queues have no settings.
func (s *site) blind() { s.restartWith(", arguments: {}", map[string]any{"management": "off"}) }

func (s *site) setPolicy(name, pattern string, priority int, definition map[string]any) {
	s.Helper()
	rig.Check(s, "set a policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, name,
		rabbithole.Policy{Pattern: pattern, ApplyTo: "queues", Priority: priority, Definition: definition})))
}

func (s *site) setOperatorPolicy(pattern string, definition map[string]any) {
	s.Helper()
	rig.Check(s, "set an operator policy", rig.Done(s.vhost.Management.PutOperatorPolicy(s.vhost.Name, "limits",
		rabbithole.OperatorPolicy{Pattern: pattern, ApplyTo: "queues", Definition: definition})))
}

// restartCleanly stops the sidecar as a roll-out would, once its apps have left.
func (s *site) restartCleanly(apps ...*client) {
	for _, app := range apps {
		app.hangUp()
	}
	s.sidecar.Stop(s)
	s.sidecar.Restart(s)
}

var quorum = table("x-queue-type", "quorum")

func TestFirstUseIsRefusedWhenTheSettingsCannotBeRead(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.declareSharded(s.app(), "orders", nil)
	for _, management := range []string{"off", "http://" + rig.FreeAddress(t)} {
		s.restartWith("", map[string]any{"management": management})
		app := s.app()
		for _, use := range []wire.Method{&wire.QueueDeclare{Queue: "orders-new", Durable: true}, &wire.BasicConsume{Queue: "orders-new"}} {
			app.cast(use)
			if text := app.refused(wire.PreconditionFailed).Text; !strings.Contains(text, "`management`") || !strings.Contains(text, "`arguments`") {
				t.Errorf("the refusal is %q", text)
			}
		}
		s.awaitProblem("sharding-refused", "orders-new", "management")

		// A queue that is sharded already goes on working.
		app.declare("orders", nil)
		app.publishMany("", "orders", 8)
		app.consume("orders")
		app.expectFrom("", "orders", 8)
		app.hangUp()
	}
}

func TestQuorumQueueNeverGetsClassicShardsUnasked(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	rig.Check(t, "set the default type", rig.Done(vhost.Management.PutVhost(vhost.Name, rabbithole.VhostSettings{DefaultQueueType: "quorum"})))
	s := &site{T: t, backend: "quorum", vhost: vhost, sidecar: rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: `- {queue: ^orders, key: "header:key", shards: 2, arguments: {}}`, Settings: map[string]any{"management": "off"},
	})}
	app, direct := s.app(), s.direct()
	// The broker cuts its refusals short, and a long name crowds out what they would reveal.
	for _, name := range []string{"orders", "orders" + strings.Repeat("s", 180)} {
		direct.declare(name, quorum)
		app.must(&wire.BasicConsume{Queue: name})
		s.awaitSharded(name)
	}
	s.declareSharded(app, "orders-by-default", nil)
}

func TestQueuesThatStayWhole(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	for reason, m := range map[string]wire.QueueDeclare{
		"exclusive":              {Exclusive: true},
		"auto-delete":            {Durable: true, AutoDelete: true},
		"x-expires":              {Durable: true, Arguments: table("x-expires", 600000)},
		"single active consumer": {Durable: true, Arguments: table("x-single-active-consumer", true, "x-max-length", 5, "x-dead-letter-exchange", "")},
		"single active":          {Durable: true, Arguments: table("x-single-active-consumer", true, "x-queue-type", "quorum")},
	} {
		declarers := map[string]*client{"orders of ours, ": app, "orders of others, ": s.direct()}
		if m.Exclusive {
			delete(declarers, "orders of others, ")
		}
		for prefix, declarer := range declarers {
			m.Queue = prefix + reason
			declarer.must(&m)
			app.consume(m.Queue)
			app.publishMany("", m.Queue, 1)
			app.take(1)
			s.awaitProblem("not-sharded", m.Queue, reason)
			if s.status(m.Queue).Name != "" {
				t.Errorf("%q is sharded", m.Queue)
			}
		}
	}
}
