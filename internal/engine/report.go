package engine

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/buildinfo"
	"github.com/shardproxy/shardproxy/routing"
)

// blockedAfter is how long an app must hold a message before it is named as
// what a layout change waits for.
const blockedAfter = 2 * time.Second

// Report describes this member from memory. See PollBacklogs.
func (e *Engine) Report() status.Report {
	report := status.Report{
		Member: e.member, Version: buildinfo.Version(), Stopping: e.stopping.Load(), Members: e.pool.size(),
		Connections: int(e.Connections.Load()), MemoryBytes: e.budget.Used(), Problems: e.problems.list(),
		Ready: e.Health() == nil, Queues: []status.QueueReport{},
	}
	if gossip := e.pool.gossip.Load(); gossip != nil {
		report.Address = (*gossip).Address()
	}
	for _, v := range e.openVHosts() {
		if err := v.log.Health(); err != nil {
			report.Problems = append(report.Problems, status.Problem{
				Code: problemNoControlLog, VHost: v.name, Cause: err.Error(),
				Remedy: "check that the broker is up and that the sidecar's account has rights in the vhost; `shardproxy doctor` tells which",
			})
		}
	}
	queues := e.queues()
	slices.SortFunc(queues, func(a, b *Queue) int {
		return cmp.Or(cmp.Compare(a.vhost.name, b.vhost.name), cmp.Compare(a.name, b.name))
	})
	for _, q := range queues {
		report.Queues = append(report.Queues, q.Report()...)
	}
	return report
}

// groups lists the groups worth reporting: those read here or known to the log.
func (q *Queue) groups(l *layout.Layout) []string {
	var groups []string
	if slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return g.Backend == routing.Stream }) {
		groups = slices.Collect(maps.Keys(l.Groups))
	}
	for _, r := range q.readings {
		if r.forwarder == nil && !r.group.Idle() {
			groups = append(groups, r.spec.name)
		}
	}
	if len(groups) == 0 {
		return []string{q.defaultGroup().name}
	}
	slices.Sort(groups)
	return slices.Compact(groups)
}

// Report describes this member's part in the queue, for each group.
func (q *Queue) Report() []status.QueueReport {
	q.mu.Lock()
	defer q.mu.Unlock()
	l, now := q.Layout(), time.Now()
	var reports []status.QueueReport
	for i, group := range q.groups(l) {
		report := status.QueueReport{VHost: q.vhost.name, Name: q.name, Group: group, Kind: string(l.Kind), Order: string(l.Order)}
		for _, g := range l.Generations() {
			report.Generations = append(report.Generations, q.reportGeneration(l, g, group, i == 0, now))
		}
		if r := q.reading(group); r != nil {
			r.addTo(&report)
		}
		if c := &q.counters; i == 0 {
			report.Keyless, report.Late, report.Parked, report.DeadLettered = c.keyless.Load(), c.late.Load(), c.parked.Load(), c.deadLettered.Load()
			report.InletForwarded, report.InletBypassed, report.Overtaken = c.forwarded.Load(), c.bypassed.Load(), c.overtaken.Load()
		}
		report.Blockers = q.blockers(l, &report)
		reports = append(reports, report)
	}
	return reports
}

func (r *reading) addTo(report *status.QueueReport) {
	report.Consumers, report.IdleConsumers = r.group.Consumers()
	report.Handovers = r.pastHandovers
	for _, f := range r.feeds {
		report.Handovers += f.handovers()
	}
	if r.hotKeys != nil {
		report.HotKeys, report.KeyedMessages = r.hotKeys.Top()
	}
}

func (q *Queue) reportGeneration(l *layout.Layout, g *routing.Generation, group string, withPublishes bool, now time.Time) status.GenerationReport {
	report := status.GenerationReport{ID: g.ID, Backend: string(g.Backend), Key: g.Key.String(), Weights: g.Weights}
	if g.Backend == routing.Stream {
		report.Stream = g.Base
	}
	isOld, route := g != &l.Generation, q.route.Load()
	if isOld {
		route = q.oldRoute
	}
	f, gates := q.feed(group, g.ID), l.Gates(group)
	for i, name := range g.ShardNames() {
		shard := status.ShardReport{Name: name, Role: status.RoleNone, Backlog: -1}
		if shard.Drained = isOld && l.Old.Done(group, i) >= layout.Drained; !isOld && !gates[i] {
			shard.Role = status.RoleGated
		}
		if withPublishes && route != nil && route.Generation != nil && route.Generation.ID == g.ID {
			shard.Published = route.published[i].Load()
		}
		if f != nil && i < len(f.unit.Shards) {
			describe(&shard, f.unit.Shards[i], now)
		}
		if b, polled := q.backlogs[backlogKey{g.ID, group, i}]; polled && now.Sub(q.polledAt) < backlogLifetime {
			q.addBacklog(&shard, f, i, b, now)
		}
		report.Shards = append(report.Shards, shard)
	}
	return report
}

func (q *Queue) addBacklog(report *status.ShardReport, f *feed, shard int, b backlog, now time.Time) {
	report.Backlog = f.unread(shard, b)
	if !b.position.NextTime.IsZero() && report.Backlog+int64(report.Buffered+report.Unacked) > 0 {
		report.OldestSeconds = max(report.OldestSeconds, now.Sub(b.position.NextTime).Seconds())
	}
}

func describe(report *status.ShardReport, shard *consumerpool.Shard, now time.Time) {
	holdings := shard.Holdings()
	if holdings.Role != status.RoleGated {
		report.Role = holdings.Role
	}
	report.Delivered, report.Settled = shard.Delivered, shard.Settled
	report.Buffered, report.Unacked = holdings.Buffered, holdings.Unacked
	if !holdings.HeldSince.IsZero() {
		report.BlockedSeconds = now.Sub(holdings.HeldSince).Seconds()
	}
	if holdings.Oldest == nil {
		return
	}
	since := holdings.Oldest.Since()
	var properties wire.Properties
	if wire.ParseProperties(holdings.Oldest.Properties, &properties) == nil && properties[wire.CreationTime] != nil {
		// Apps that write milliseconds there would seem to come from the future.
		if seconds := binary.BigEndian.Uint64(properties[wire.CreationTime]); seconds > 0 && seconds < uint64(since.Unix()) {
			since = time.Unix(int64(seconds), 0)
		}
	}
	report.OldestSeconds = now.Sub(since).Seconds()
}

// blockers says what a layout change waits for, as far as this member knows.
func (q *Queue) blockers(l *layout.Layout, report *status.QueueReport) []string {
	if l.Old == nil {
		return nil
	}
	var blockers []string
	if q.vhost.log.Blocked() || q.vhost.publisher.Blocked() {
		blockers = append(blockers, "a memory or disk alarm on the broker blocks the control log and the end marks")
	}
	if failure := q.moveFailure.Load(); failure != nil {
		blockers = append(blockers, "the old messages cannot be moved into the ordinary queue: "+*failure)
	}
	if writers := l.Old.Writers; len(writers) > 0 {
		const named = 5
		blockers = append(blockers, fmt.Sprintf("%d sidecars have unconfirmed publishes to the old shards, or do not answer: %s",
			len(writers), strings.Join(writers[:min(len(writers), named)], ", ")))
	}
	consumers := report.Consumers
	q.peerClaims(func(_ string, claim consumerpool.Claim) { consumers += claim.Consumers })
	f, unread := q.feed(report.Group, l.Old.Generation.ID), int64(0)
	for i, shard := range report.Generations[0].Shards {
		if f != nil && f.blocked[i] != "" {
			blockers = append(blockers, fmt.Sprintf("%s: %s", shard.Name, f.blocked[i]))
		}
		if !shard.Drained && shard.BlockedSeconds > blockedAfter.Seconds() {
			blockers = append(blockers, fmt.Sprintf("an app has held a message of %s unacked for %.0f s", shard.Name, shard.BlockedSeconds))
		}
		if !shard.Drained && q.backlogs[backlogKey{l.Old.Generation.ID, report.Group, i}].readers == 0 {
			unread += max(0, shard.Backlog)
		}
	}
	if l.Unsharding() {
		return blockers
	}
	if unread > 0 && consumers == 0 && l.Old.Generation.Backend != routing.Stream {
		blockers = append(blockers, fmt.Sprintf("%d old messages wait for a consumer", unread))
	} else if unread > 0 && consumers == 0 {
		blockers = append(blockers, fmt.Sprintf("%d old messages wait for group %q", unread, report.Group))
	}
	return blockers
}
