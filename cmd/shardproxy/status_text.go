package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/display"
)

const (
	// A generation with more than maxShardRows shards shows only its worstShardRows.
	maxShardRows   = 16
	worstShardRows = 10
	shownHotKeys   = 5
)

// statusText is the report being written. All of it passes through row, which
// is where users' text is made safe.
type statusText struct {
	table *tabwriter.Writer
	// before has each shard's counters as they were seconds ago.
	before  map[[3]string]status.Flow
	seconds float64
}

func (t *statusText) row(cells ...any) {
	safe := make([]string, len(cells))
	for i, cell := range cells {
		safe[i] = display.Text(fmt.Sprint(cell))
	}
	_, _ = fmt.Fprintln(t.table, strings.Join(safe, "\t")) // It writes to memory.
}

func (t *statusText) linef(format string, args ...any) { t.row(fmt.Sprintf(format, args...)) }

// renderStatus shows rates in place of totals when previous is an earlier status.
func renderStatus(pool, previous *status.Pool) string {
	var out strings.Builder
	t := &statusText{table: tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0), before: map[[3]string]status.Flow{}}
	for _, queue := range previous.Queues {
		t.seconds = pool.Time.Sub(previous.Time).Seconds()
		for _, generation := range queue.Generations {
			for _, shard := range generation.Shards {
				t.before[[3]string{queue.VHost, queue.Group, shard.Name}] = shard.Flow
			}
		}
	}
	t.members(pool.Members)
	for i := range pool.Queues {
		t.queue(&pool.Queues[i])
	}
	if len(pool.Queues) == 0 {
		t.row()
		t.row("No queue is sharded yet. One appears when an app declares or consumes a name that a policy matches.")
	}
	t.problems(pool.Problems)
	if pool.Hidden != "" {
		t.row()
		t.row(pool.Hidden)
	}
	_ = t.table.Flush()
	return out.String()
}

func (t *statusText) members(members []status.Member) {
	t.row("MEMBER", "STATE", "CONNECTIONS", "CONSUMERS", "SHARDS", "VERSION")
	for _, m := range members {
		state := "not ready"
		if m.Stopping {
			state = "stopping"
		} else if m.Ready {
			state = "ready"
		}
		t.row(m.Name, state, m.Connections, m.Consumers, m.Shards, m.Version)
	}
}

func (t *statusText) queue(q *status.Queue) {
	place := "vhost " + q.VHost
	if q.Group != "" {
		place += ", group " + q.Group
	}
	t.row()
	t.linef("%s (%s): %s", q.Name, place, q.Health)
	t.linef("  lag %d, oldest %s; consumers %d, idle %d; order %s; skew %.1f",
		q.Lag, status.Age(q.LagSeconds), q.Consumers, q.IdleConsumers, q.Order, q.Skew)
	if q.InletLag > 0 {
		t.linef("  Of the lag, %d are in the inlet.", q.InletLag)
	}
	for _, pause := range q.Pauses {
		t.linef("  Paused since %s: %s", timeCell(pause.Since), pausedWhat(pause.Key))
	}
	for i := range q.Generations {
		t.generation(q, &q.Generations[i], i < len(q.Generations)-1)
	}
	if change := q.Change; change != nil {
		t.linef("  Changing to generation %s: %d of %d old shards drained, lag %d", change.To, change.Drained, change.Shards, change.Remaining)
		for _, blocker := range change.Blockers {
			t.linef("    waiting: %s", blocker)
		}
	}
	for _, side := range q.SetAside {
		t.linef("  Set aside: %d messages of the key %q, from shard %d (%s)", side.Lag, side.Key, side.From, side.Health)
	}
	t.stuck(q)
	var hot []string
	for _, key := range q.HotKeys[:min(len(q.HotKeys), shownHotKeys)] {
		hot = append(hot, fmt.Sprintf("%q %.0f%% (shard %d)", key.Key, 100*float64(key.Count)/float64(max(q.KeyedMessages, key.Count, 1)), key.Shard))
	}
	t.list("Hot keys", hot)
	t.list("Counted", nonZero(map[string]uint64{
		"keyless": q.Keyless, "late": q.Late, "parked": q.Parked, "dead-lettered": q.DeadLettered, "hand-overs": q.Handovers, "lent": q.Lent,
		"forwarded from the inlet": q.InletForwarded, "left to the inlet": q.InletBypassed, "overtaken by retention": q.Overtaken,
	}))
	t.inflow(&q.Inflow)
	if q.Advice != nil {
		t.linef("  Advice: %s", q.Advice.Reason)
		if q.Advice.Command != "" {
			t.linef("    %s", q.Advice.Command)
		}
	}
}

func (t *statusText) stuck(q *status.Queue) {
	if len(q.Stuck) == 0 {
		return
	}
	t.linef("  Stuck or failing messages (%d of %d):", len(q.Stuck), q.StuckMessages)
	t.row("    KEY", "MESSAGE ID", "SHARD", "STATE", "CONSUMER", "POD", "AGE", "DELIVERIES")
	for _, m := range q.Stuck {
		t.row(fmt.Sprintf("    %q", m.Key), cmp.Or(m.MessageID, "-"), m.Shard, m.State, cmp.Or(m.Consumer, "-"), cmp.Or(m.Member, "-"), status.Age(m.Seconds), m.Deliveries)
	}
}

func (t *statusText) inflow(inflow *status.Inflow) {
	if inflow.ViaInlet == 0 {
		return
	}
	share := fmt.Sprintf("  Inlet: %.3g%% of the last minute's messages took it.", 100*inflow.InletShare())
	if inflow.Remedy == "" {
		t.row(share)
		return
	}
	t.row(share + " To send them straight to the shards, add to the publishers' policy:")
	t.linef("    %s", inflow.Remedy)
}

func (t *statusText) list(title string, items []string) {
	if len(items) > 0 {
		t.linef("  %s: %s", title, strings.Join(items, ", "))
	}
}

func nonZero(counts map[string]uint64) []string {
	var items []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		if counts[name] > 0 {
			items = append(items, fmt.Sprintf("%d %s", counts[name], name))
		}
	}
	return items
}

func (t *statusText) generation(q *status.Queue, g *status.Generation, old bool) {
	title := fmt.Sprintf("  Generation %s: %d × %s, key %s", g.ID, len(g.Shards), g.Backend, cmp.Or(g.Key, "none"))
	if g.Stream != "" {
		title += ", super stream " + g.Stream
	}
	if old {
		title += " (old)"
	}
	t.row(title)
	shards := slices.DeleteFunc(slices.Clone(g.Shards), func(s status.Shard) bool { return s.Health == status.HealthDrained })
	if len(shards) == 0 {
		t.row("    drained")
		return
	}
	if len(shards) > maxShardRows {
		healths := map[string]uint64{}
		for _, shard := range g.Shards {
			healths[string(shard.Health)]++
		}
		t.linef("    %s. The worst %d (--json has all):", strings.Join(nonZero(healths), ", "), worstShardRows)
		slices.SortStableFunc(shards, func(a, b status.Shard) int {
			return cmp.Or(cmp.Compare(b.Health.Severity(), a.Health.Severity()), cmp.Compare(b.Lag, a.Lag))
		})
		shards = shards[:worstShardRows]
	}
	t.row("    SHARD", "HEALTH", "HOLDER", "STANDBYS", "LAG", "OLDEST", "UNACKED", "PUBLISHED", "SETTLED")
	for _, s := range shards {
		health, holder := string(s.Health), cmp.Or(s.Holder, "-")
		if s.Health == status.HealthBlocked {
			health += " " + status.Age(s.BlockedSeconds)
		}
		if s.Role == status.RoleDraining {
			holder += " (draining)"
		}
		before := t.before[[3]string{q.VHost, q.Group, s.Name}]
		t.row(fmt.Sprint("    ", s.Index), health, holder, len(s.Standbys), s.Lag, status.Age(s.LagSeconds), s.Unacked,
			t.count(s.Published, before.Published), t.count(s.Settled, before.Settled))
	}
	for _, s := range shards {
		var loans []string
		for _, loan := range s.Loans {
			loans = append(loans, fmt.Sprintf("%d to %s", loan.Messages, loan.Member))
		}
		t.list(fmt.Sprintf("  Shard %d lends", s.Index), loans)
	}
}

// count is a total, or a rate. Sums fall when a member leaves; a rate does not.
func (t *statusText) count(now, before uint64) string {
	if t.seconds <= 0 {
		return fmt.Sprint(now)
	}
	return fmt.Sprintf("%.0f/s", float64(now-min(now, before))/t.seconds)
}

func (t *statusText) problems(problems []status.PoolProblem) {
	if len(problems) > 0 {
		t.row()
		t.row("Problems")
	}
	for _, p := range problems {
		subject := p.Code
		if p.Queue != "" {
			subject += fmt.Sprintf(", %s (vhost %s)", p.Queue, p.VHost)
		}
		if len(p.Members) > 0 {
			subject += ", on " + strings.Join(p.Members, ", ")
		}
		t.linef("  %s: %s", subject, p.Cause)
		if p.Remedy != "" {
			t.linef("    remedy: %s", p.Remedy)
		}
	}
}
