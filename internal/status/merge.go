package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

const maxHotKeys = 10

// part is one member's report of one queue.
type part struct {
	member string
	*QueueReport
}

type queueID struct{ vhost, name, group string }

// Merge makes one picture of the members' reports, whatever their order. Of
// several reports from one member, the first counts.
func Merge(reports []Report) Pool { return merge(reports, false) }

func merge(reports []Report, hideKeys bool) Pool {
	reports = slices.Clone(reports)
	slices.SortStableFunc(reports, func(a, b Report) int { return cmp.Compare(a.Member, b.Member) })
	reports = slices.CompactFunc(reports, func(a, b Report) bool { return a.Member == b.Member })

	parts := map[queueID][]part{}
	for _, report := range reports {
		for i, queue := range report.Queues {
			id := queueID{asInJSON(queue.VHost), asInJSON(queue.Name), asInJSON(queue.Group)}
			parts[id] = append(parts[id], part{report.Member, &report.Queues[i]})
		}
	}
	pool := Pool{Format: Format, Queues: []Queue{}, Problems: mergeProblems(reports)}
	for _, id := range slices.SortedFunc(maps.Keys(parts), func(a, b queueID) int {
		return cmp.Or(cmp.Compare(a.vhost, b.vhost), cmp.Compare(a.name, b.name), cmp.Compare(a.group, b.group))
	}) {
		queue := mergeQueue(parts[id], hideKeys)
		pool.Queues = append(pool.Queues, queue)
		for _, problem := range queue.problems() {
			pool.Problems = append(pool.Problems, PoolProblem{Problem: problem})
		}
	}
	pool.Members = members(reports, pool.Queues)
	return pool
}

// asInJSON spells text as it is after a trip through JSON, which peers' reports
// have made and this member's own has not.
func asInJSON(text string) string { return string([]rune(text)) }

func members(reports []Report, queues []Queue) []Member {
	held := map[string]int{}
	for _, queue := range queues {
		for _, generation := range queue.Generations {
			for _, shard := range generation.Shards {
				held[shard.Holder]++
			}
		}
	}
	list := make([]Member, len(reports))
	for i, r := range reports {
		list[i] = Member{
			Name: r.Member, Address: r.Address, Version: r.Version, Ready: r.Ready, Stopping: r.Stopping,
			Connections: r.Connections, MemoryBytes: r.MemoryBytes, Shards: held[r.Member],
		}
		for _, queue := range r.Queues {
			list[i].Consumers += queue.Consumers
		}
	}
	return list
}

func mergeProblems(reports []Report) []PoolProblem {
	problems, position, known := []PoolProblem{}, map[Problem]int{}, 0
	for _, report := range reports {
		known = max(known, report.Members)
		for _, problem := range report.Problems {
			at, seen := position[problem]
			if !seen {
				at, position[problem] = len(problems), len(problems)
				problems = append(problems, PoolProblem{Problem: problem})
			}
			problems[at].Members = slices.Compact(append(problems[at].Members, report.Member))
		}
	}
	if known > len(reports) {
		problems = append(problems, PoolProblem{Problem: Problem{
			Code:   "members-missing",
			Cause:  fmt.Sprintf("only %d of %d members answered, so the shards of the others may show as unread", len(reports), known),
			Remedy: "this is brief when a member dies; if it lasts, check that the members reach each other's gossip port by TCP and UDP",
		}})
	}
	return problems
}

func mergeQueue(parts []part, hideKeys bool) Queue {
	first := parts[0]
	q := Queue{VHost: first.VHost, Name: first.Name, Group: first.Group, Kind: first.Kind, Order: first.Order}
	var blockers []string
	for _, p := range parts {
		q.addCounts(p.QueueReport)
		blockers = append(blockers, p.Blockers...)
	}
	q.Generations, q.Inflow = mergeGenerations(parts), mergeInflows(parts)
	q.Stuck, q.Pauses = mergeStuck(parts, hideKeys), mergePauses(parts, hideKeys)
	q.InletLag = inletLag(parts)
	q.Lag, q.Health = q.InletLag, q.judgeInlet()
	for _, generation := range q.Generations {
		for i := range generation.Shards {
			q.addShard(&generation.Shards[i])
		}
	}
	q.addSides(parts, hideKeys)
	// Keys are hidden once they are counted, and before the advice quotes one.
	q.HotKeys = mergeHotKeys(parts)
	if hideKeys {
		for i := range q.HotKeys {
			q.HotKeys[i].Key = HiddenKey
		}
	}
	if len(q.Generations) > 0 {
		slices.Sort(blockers)
		q.Change = q.change(slices.Compact(blockers))
		q.Skew = q.current().skew()
		q.Advice = advise(&q, parts)
	}
	return q
}

func (q *Queue) addShard(shard *Shard) {
	shard.Health = shard.judge(q)
	q.add(shard.Flow)
	if shard.Health.Severity() > q.Health.Severity() {
		q.Health = shard.Health
	}
}

// inletLag counts the backlog once, since every member that polls sees the same messages.
func inletLag(parts []part) int64 {
	var backlog, held int64
	for _, p := range parts {
		backlog, held = max(backlog, p.InletBacklog), held+int64(p.InletHeld)
	}
	return backlog + held
}

func (q *Queue) current() *Generation { return &q.Generations[len(q.Generations)-1] }

func (q *Queue) addCounts(r *QueueReport) {
	q.Consumers += r.Consumers
	q.IdleConsumers += r.IdleConsumers
	q.StuckMessages += r.StuckMessages
	q.KeyedMessages += r.KeyedMessages
	q.Keyless += r.Keyless
	q.Late += r.Late
	q.Parked += r.Parked
	q.DeadLettered += r.DeadLettered
	q.InletForwarded += r.InletForwarded
	q.InletBypassed += r.InletBypassed
	q.Handovers += r.Handovers
	q.Overtaken += r.Overtaken
}

// change is nil once nothing waits. Old streams stay listed long after that.
func (q *Queue) change(blockers []string) *Change {
	change := Change{From: []string{}, To: q.current().ID, Blockers: blockers}
	for _, old := range q.Generations[:len(q.Generations)-1] {
		change.From = append(change.From, old.ID)
		for _, shard := range old.Shards {
			change.Shards++
			change.Remaining += shard.Lag
			if shard.Drained {
				change.Drained++
			}
		}
	}
	if change.Drained == change.Shards && len(blockers) == 0 {
		return nil
	}
	return &change
}

func mergeGenerations(parts []part) []Generation {
	merged := []Generation{}
	for _, p := range parts {
		for i, report := range p.Generations {
			at := findGeneration(merged, report.ID)
			if at < 0 {
				at = placeGeneration(merged, p.Generations[i+1:])
				merged = slices.Insert(merged, at, Generation{
					ID: report.ID, Backend: report.Backend, Key: report.Key, Weights: report.Weights, Stream: report.Stream,
					Shards: []Shard{},
				})
			}
			merged[at].addShards(p.member, report.Shards)
		}
	}
	for _, generation := range merged {
		for i := range generation.Shards {
			shard := &generation.Shards[i]
			shard.Lag += max(shard.Backlog, 0)
		}
	}
	return merged
}

func findGeneration(list []Generation, id string) int {
	return slices.IndexFunc(list, func(g Generation) bool { return g.ID == id })
}

// placeGeneration finds room for a generation before those that follow it.
// Members read the control log at their own pace, so their lists may differ.
func placeGeneration(merged []Generation, later []GenerationReport) int {
	for _, report := range later {
		if at := findGeneration(merged, report.ID); at >= 0 {
			return at
		}
	}
	return len(merged)
}

func (g *Generation) addShards(member string, reports []ShardReport) {
	for i, report := range reports {
		if i == len(g.Shards) {
			g.Shards = append(g.Shards, Shard{Index: i, Name: report.Name, Role: RoleNone, Backlog: -1})
		}
		g.Shards[i].addReport(member, report)
	}
}

// claims ranks the roles that can speak for a shard.
var claims = map[Role]int{RoleGated: 1, RoleOwner: 2, RoleDraining: 3, RoleActive: 4}

func (s *Shard) addReport(member string, r ShardReport) {
	s.add(Flow{
		Published: r.Published, Delivered: r.Delivered, Settled: r.Settled, Lent: r.Lent,
		Lag: int64(r.Buffered + r.Unacked), LagSeconds: r.OldestSeconds,
	})
	// Every member that polls sees the same messages, so backlogs do not add up.
	s.Backlog = max(s.Backlog, r.Backlog)
	s.Buffered += r.Buffered
	s.Unacked += r.Unacked
	if r.BlockedSeconds > s.BlockedSeconds {
		s.BlockedSeconds, s.BlockedAt = r.BlockedSeconds, r.BlockedAt
	}
	for _, borrower := range slices.Sorted(maps.Keys(r.Loans)) {
		s.Loans = append(s.Loans, Loan{borrower, r.Loans[borrower]})
	}
	s.Drained, s.Paused, s.Looping = s.Drained || r.Drained, s.Paused || r.Paused, s.Looping || r.Looping

	waiting, role := member, r.Role
	if claims[r.Role] > claims[s.Role] {
		waiting, role, s.Role = s.Holder, s.Role, r.Role
		if r.Role.Holds() {
			s.Holder = member
		}
	}
	// An owner that another member is active ahead of waits in line too.
	if role == RoleStandby || role == RoleOwner {
		s.Standbys = append(s.Standbys, waiting)
	}
}

func mergeHotKeys(parts []part) []HotKey {
	counts := map[HotKey]uint64{}
	for _, p := range parts {
		for _, hot := range p.HotKeys {
			counts[HotKey{Key: asInJSON(hot.Key), Shard: hot.Shard}] += hot.Count
		}
	}
	var keys []HotKey
	for hot, count := range counts {
		hot.Count = count
		keys = append(keys, hot)
	}
	slices.SortFunc(keys, func(a, b HotKey) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key), cmp.Compare(a.Shard, b.Shard))
	})
	return keys[:min(len(keys), maxHotKeys)]
}
