package backlog

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// Backlogs are polled when somebody asks for them, at most this often.
	pollInterval = 500 * time.Millisecond
	// PollLifetime is how long reports show the result of a poll.
	PollLifetime = 5 * time.Second
	// blockedAfter is how long an app must hold a message before it is named as
	// what a layout change waits for.
	blockedAfter = 2 * time.Second
)

// poll is what the broker said of all shards, or of those that no peer owns.
type poll struct {
	at         time.Time
	everything bool
	backlogs   map[shardKey]*backend.Backlog
	inlet      int64
}

type shardKey struct {
	generation, group string
	shard             int
}

// groups lists those worth reporting: the ones that are read here or known to the log.
func (q *Queue) groups(l *layout.Layout) (groups []string) {
	if l.HasStream() {
		groups = slices.Collect(maps.Keys(l.Groups))
	}
	for _, readers := range q.Consumers.Readers() {
		if !readers.IsIdle() {
			groups = append(groups, readers.Name())
		}
	}
	if len(groups) == 0 {
		return []string{q.DefaultGroupName()}
	}
	slices.Sort(groups)
	return slices.Compact(groups)
}

// Poll asks the broker for the backlogs that the next Report shows: of every shard, or
// only of those that no peer owns. One that cannot be had shows as unknown.
func (q *Queue) Poll(ctx context.Context, everything bool) {
	v, l, last := q.VHost, q.Layout(), q.lastPoll.Load()
	if last != nil && time.Since(last.at) < pollInterval && (last.everything || !everything) || v.Log.Health() != nil {
		return
	}
	backlogs := map[shardKey]*backend.Backlog{}
	for _, group := range q.groups(l) {
		for _, s := range slices.DeleteFunc(q.places(l, only(group)), func(s backend.Shards) bool { return isInlet(&s) }) {
			which := s.All()
			if !everything {
				owned := v.Peers.Owned(reconcile.ClaimName(l, s, reconcile.Group{Name: group}))
				which = slices.DeleteFunc(which, func(shard int) bool { return slices.Contains(owned, shard) })
			}
			polled, err := v.Backend(s.Backend).Count(ctx, s, l.Position(&s, group), which)
			for i := 0; i < len(polled) && err == nil; i++ {
				if !polled[i].Gone {
					backlogs[shardKey{s.ID, group, which[i]}] = &polled[i]
				}
			}
		}
	}
	inlet := q.pollInlet(ctx, l, everything)
	q.lastPoll.Store(&poll{time.Now(), everything, backlogs, inlet})
}

func (q *Queue) pollInlet(ctx context.Context, l *layout.Layout, everything bool) (messages int64) {
	if l.Inlet() == nil || !everything && q.VHost.Peers.Share(l).Forwards {
		return 0
	}
	s := l.Inlet().Shards()
	// An inlet that cannot be counted adds nothing.
	backlogs, _ := q.Backlogs(ctx, s, "")
	q.Forwarder.Holdings(s.ID, backlogs)
	for _, b := range backlogs {
		messages += max(0, b.Messages)
	}
	return messages
}

// Report describes this member's part in the queue from memory, for each group.
func (q *Queue) Report() (reports []status.QueueReport) {
	l, last := q.Layout(), q.lastPoll.Load()
	if last == nil || time.Since(last.at) >= PollLifetime {
		last = &poll{}
	}
	for i, group := range q.groups(l) {
		polled := func(generation string, shard int) *backend.Backlog {
			return last.backlogs[shardKey{generation, group, shard}]
		}
		report := status.QueueReport{VHost: q.VHost.Name, Name: q.Name, Group: group, Kind: string(l.Kind), Order: string(l.Order)}
		for _, g := range l.Generations() {
			report.Generations = append(report.Generations, describe(l, g, group, polled))
		}
		report.Sides = describeSides(l, q.Sides(), group, polled)
		if readers := q.Consumers.Group(group); readers != nil {
			readers.Describe(&report, polled)
		}
		addAges(&report, polled)
		report.InletBacklog, report.InletHeld = last.inlet, q.Forwarder.Holds()
		q.Consumers.DescribeTrouble(&report)
		q.addPauses(l, &report)
		if keys, total := q.Publishing.HotKeys(); total > 0 {
			report.HotKeys, report.KeyedMessages = keys, total
		}
		if i == 0 {
			q.addCounters(&report)
		}
		if l.Old != nil {
			report.Blockers = slices.Concat(q.sharedBlockers(l), report.Blockers, q.groupBlockers(l, &report, polled))
		}
		reports = append(reports, report)
	}
	return reports
}

// polledBacklog returns nil for a shard that was not polled lately.
type polledBacklog = func(generation string, shard int) *backend.Backlog

func describe(l *layout.Layout, g *routing.Generation, group string, polled polledBacklog) status.GenerationReport {
	report := status.GenerationReport{ID: g.ID, Backend: string(g.Backend), Key: g.Key.String(), Weights: g.Weights}
	if g.Traits().Positions {
		report.Stream = g.Base
	}
	old, gates := l.Leaving(g.ID), l.GatesOf(g, group)
	for i, name := range g.ShardNames() {
		shard := status.ShardReport{Name: name, Role: status.RoleNone, Backlog: -1, Drained: old != nil && old.Done(group, i) >= layout.Drained}
		if !shard.Drained && !gates[i] {
			shard.Role = status.RoleGated
		}
		if b := polled(g.ID, i); b != nil {
			shard.Backlog = b.Messages
		}
		report.Shards = append(report.Shards, shard)
	}
	return report
}

func describeSides(l *layout.Layout, sides []layout.Side, group string, polled polledBacklog) (reports []status.SideReport) {
	for _, side := range sides {
		if !side.InUse() || !side.IsFor(group) {
			continue
		}
		report := status.SideReport{GenerationReport: describe(l, &side.Generation, group, polled), KeyText: side.KeyText, From: side.Shard}
		report.Shards[0].Role = status.RoleGated
		if side.Stage >= layout.SideOpen && side.IsNext(sides) {
			report.Shards[0].Role = status.RoleNone
		}
		reports = append(reports, report)
	}
	return reports
}

func (q *Queue) addPauses(l *layout.Layout, report *status.QueueReport) {
	for _, pause := range q.Pauses() {
		if !pause.Covers(report.Group) {
			continue
		}
		report.Pauses = append(report.Pauses, status.Pause{Key: status.Cut(pause.Key), Since: pause.Since})
		shards := l.Place(pause.Selector)
		for _, g := range report.Generations {
			only, placed := shards[g.ID]
			for i := range g.Shards {
				g.Shards[i].Paused = g.Shards[i].Paused || !placed || i == only
			}
		}
		for _, side := range q.Sides() {
			if place := report.Place(side.ID()); place != nil && pause.MayBeIn(&side) {
				place.Shards[0].Paused = true
			}
		}
	}
}

// addAges adds what only a stream can tell: when the oldest message that is not acked was written.
func addAges(report *status.QueueReport, polled polledBacklog) {
	for _, g := range report.Generations {
		for i := range g.Shards {
			shard, b := &g.Shards[i], polled(g.ID, i)
			if b != nil && !b.NextTime.IsZero() && shard.Backlog+int64(shard.Buffered+shard.Unacked) > 0 {
				shard.OldestSeconds = max(shard.OldestSeconds, time.Since(b.NextTime).Seconds())
			}
		}
	}
}

func (q *Queue) addCounters(report *status.QueueReport) {
	c := &q.Counters
	report.Inflow = q.Forwarder.Inflow()
	report.Keyless, report.Late, report.Parked, report.DeadLettered = c.Keyless.Load(), c.Late.Load(), c.Parked.Load(), c.DeadLettered.Load()
	report.InletForwarded, report.InletBypassed, report.Overtaken = c.Forwarded.Load(), c.Bypassed.Load(), c.Overtaken.Load()
	for _, g := range report.Generations {
		for i := range g.Shards {
			g.Shards[i].Published = q.Publishing.Published(g.ID, i)
		}
	}
}

// SetBlocker has reports say why a job keeps a layout change waiting, until it is called with no reason.
func (q *Queue) SetBlocker(job, reason string) {
	if reason == "" {
		q.blockers.Delete(job)
	} else {
		q.blockers.Store(job, job+": "+reason)
	}
}

// sharedBlockers says what a layout change waits for in all groups, as far as this member knows.
func (q *Queue) sharedBlockers(l *layout.Layout) (blockers []string) {
	for _, reason := range q.blockers.Range {
		blockers = append(blockers, reason.(string))
	}
	slices.Sort(blockers)
	if q.VHost.Log.Blocked() || q.VHost.Queues.Blocked() {
		blockers = append(blockers, "a memory or disk alarm on the broker blocks the control log and the end marks")
	}
	if writers := l.AwaitedWriters(); len(writers) > 0 {
		const named = 5
		blockers = append(blockers, fmt.Sprintf("%d sidecars have unconfirmed publishes to the old shards, or do not answer: %s",
			len(writers), strings.Join(writers[:min(len(writers), named)], ", ")))
	}
	return blockers
}

func (q *Queue) groupBlockers(l *layout.Layout, report *status.QueueReport, polled polledBacklog) (blockers []string) {
	old, unread := &l.Old.Generation, int64(0)
	for i, shard := range report.Generations[0].Shards {
		if shard.BlockedSeconds > blockedAfter.Seconds() {
			blockers = append(blockers, fmt.Sprintf("an app has held a message of %s unacked for %.0f s", shard.Name, shard.BlockedSeconds))
		}
		if b := polled(old.ID, i); !shard.Drained && b != nil && b.Readers == 0 {
			unread += max(0, shard.Backlog)
		}
	}
	if slices.ContainsFunc(report.Generations[0].Shards, func(s status.ShardReport) bool { return s.Paused && !s.Drained }) {
		return append(blockers, "paused messages in the old shards wait for `shardproxy resume`")
	}
	switch {
	case unread == 0, l.Unsharding(), report.Consumers+q.VHost.Peers.Share(l).Consumers > 0:
		return blockers
	case old.Traits().Positions:
		return append(blockers, fmt.Sprintf("%d old messages wait for group %q", unread, report.Group))
	}
	return append(blockers, fmt.Sprintf("%d old messages wait for a consumer", unread))
}

// AddToPeerReport says how far this member's readers have come.
func (q *Queue) AddToPeerReport(report *peers.Report) {
	report.Forwarding[q.Layout().ID] = q.Forwarder.Holds()
	for _, readers := range q.Consumers.Readers() {
		readers.AddToPeerReport(report)
	}
}
