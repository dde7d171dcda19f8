package soak

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// upgrade replaces the release under traffic, with no other fault, since the release does not keep every promise through those.
func (p *pool) upgrade() {
	for _, m := range p.members {
		m.keepCounts()
		m.Stop(p.t)
		m.Switch("", p.policies("")...)
		m.Restart(p.t)
		recovery := p.awaitCoverage()
		p.journal.announce("upgraded %s; covered after %s; %d confirmed", m.Name, recovery.Round(time.Millisecond), p.confirmed())
	}
	p.leaveRelease()
	// The pool now replaces its quorum shards by itself, and a command must not meet that change.
	ctx, cancel := context.WithTimeout(context.Background(), coveragePatience)
	defer cancel()
	p.await(ctx, "all quorum shards have front queues", func() bool {
		return !slices.ContainsFunc(p.members[0].Status(p.t).Queues, func(q status.Queue) bool {
			return slices.ContainsFunc(q.Generations, func(g status.Generation) bool {
				return g.Backend == "quorum" && !strings.HasPrefix(g.ID, string(routing.MarkGuarded))
			})
		})
	})
	p.awaitCoverage()
}

// leaveRelease asks for what the release cannot do: it loses messages to catch-all policies, and shows its own names.
func (p *pool) leaveRelease() {
	p.current.Store(true)
	rig.Check(p.t, "set the catch-all policies", p.setCatchAlls(p.vhost.Management, 0))
}
