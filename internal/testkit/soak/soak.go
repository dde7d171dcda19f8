// Package soak runs four sidecars on a three-node cluster, with keyed traffic on
// every backend and the usual set-up, through a plan of faults. Package traffic judges the result.
package soak

import (
	"context"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// coveragePatience allows for the broker's own recovery on a busy machine.
const coveragePatience = 2 * time.Minute

// Options shape a run.
type Options struct {
	Rounds    []Round
	PerSecond int
	// Messages is how many must be confirmed before the run ends.
	Messages int
	// Progress gets a line for each round.
	Progress io.Writer
	// StuckBacklog is how many messages wait behind a stuck one.
	StuckBacklog int
	// Memory is the sidecars' setting of that name, or "" for their default.
	Memory string
	// Release is a binary that the pool runs at first. It is upgraded one sidecar at a time, before the rounds.
	Release string
	// KeepLogs saves the logs of a run that passes too.
	KeepLogs bool
}

// Summary is what a run did.
type Summary struct {
	Faults map[Kind]int
	// Recoveries are the times from each round's healing to coverage, shortest first.
	Recoveries []time.Duration
	Queues     []QueueSummary
}

// QueueSummary is one queue's traffic.
type QueueSummary struct {
	Name string
	traffic.Counts
	// Late is what the sidecars counted. None of those may have been confirmed.
	Late int
	// Lent counts deliveries that a sidecar other than the holder made.
	Lent int
	// Rejected counts the messages that were dead-lettered and tried again.
	Rejected int
}

// StartCluster starts a cluster to run on.
func StartCluster(t rig.T) *rig.Cluster {
	return rig.StartCluster(quiet{t}, nodes, rig.Options{
		// Else every classic shard would live on the node of the sidecar that made it. The interval is the broker's default.
		Config: "queue_leader_locator = balanced\ncollect_statistics_interval = 5000",
		// A queue otherwise waits three minutes before it sends a dead letter again that a failed node had not confirmed.
		Advanced: "{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 10000}]}",
	})
}

// Run plays the rounds in a new vhost, and fails t if a promise is broken.
func Run(t rig.T, cluster *rig.Cluster, options Options) Summary {
	p := startPool(t, cluster, options)
	t.Cleanup(func() {
		if t.Failed() || options.KeepLogs {
			p.keepEvidence()
		}
	})
	stopPublishers, stopConsumers := p.startApps()
	summary := Summary{Faults: map[Kind]int{}}
	p.awaitCoverage()
	if options.Release != "" {
		p.upgrade()
	}
	for i, round := range options.Rounds {
		if t.Failed() {
			t.Logf("the run is cut short, so what is still on its way counts as lost")
			break
		}
		p.play(round)
		recovery := p.awaitCoverage()
		p.journal.announce("round %d of %d: %v; covered after %s; %d confirmed",
			i+1, len(options.Rounds), round, recovery.Round(time.Millisecond), p.confirmed())
		for _, fault := range round {
			summary.Faults[fault.Kind]++
		}
		summary.Recoveries = append(summary.Recoveries, recovery)
	}
	slices.Sort(summary.Recoveries)
	if !t.Failed() {
		p.awaitBalance()
		limit := rig.Patience + 2*time.Duration(options.Messages/options.PerSecond)*time.Second
		rig.Within(t, limit, "enough messages are confirmed", func() bool { return p.confirmed() >= options.Messages })
		stopPublishers()
		p.awaitCoverage()
		p.awaitOutcomes()
		stopConsumers()
	}
	summary.Queues = p.judge(summary.Faults)
	return summary
}

func (p *pool) confirmed() (total int) {
	for _, q := range p.queues {
		total += q.history.Counts().Confirmed
	}
	return total
}

// awaitCoverage waits until every sidecar has had a probe of every key confirmed,
// all that was confirmed by then has reached an app, and no change is under way.
func (p *pool) awaitCoverage() time.Duration {
	healed := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), coveragePatience)
	defer cancel()
	await := func(what string, holds func() bool) { p.await(ctx, what, holds) }
	var confirmed atomic.Int32
	for _, m := range p.members {
		for _, q := range p.queues {
			go func() {
				if p.insist(ctx, "probe of "+q.name, m, q.probe) {
					confirmed.Add(1)
				}
			}()
		}
	}
	await("every probe is confirmed", func() bool { return int(confirmed.Load()) == len(p.members)*len(p.queues) })
	probed := time.Now()
	for _, q := range p.queues {
		await("all confirmed messages of "+q.name+" are delivered", func() bool { return q.history.MissingBefore(probed) == 0 })
	}
	recovery := time.Since(healed)
	await("every layout change has finished", func() bool {
		p.covered = p.members[0].Status(p.t)
		return len(p.covered.Queues) == len(p.queues) &&
			!slices.ContainsFunc(p.covered.Queues, func(q status.Queue) bool { return len(q.Generations) != 1 })
	})
	return recovery
}

// await takes a context that ends after coveragePatience.
func (p *pool) await(ctx context.Context, what string, holds func() bool) {
	for !p.t.Failed() && !holds() {
		if !pause(ctx, 50*time.Millisecond) {
			p.t.Errorf("after %s, still not true: %s", coveragePatience, what)
		}
	}
	p.journal.note("waited until %s", what)
}

func (p *pool) awaitOutcomes() {
	ctx, cancel := context.WithTimeout(context.Background(), coveragePatience)
	defer cancel()
	for _, q := range p.queues {
		if q.consumer.Async {
			p.await(ctx, "all of "+q.name+" is handled, dead-lettered and tried again", func() bool { return len(q.history.Unfinished()) == 0 })
		}
	}
}

// awaitBalance shows that the pool is whole again, and no sidecar is stuck.
func (p *pool) awaitBalance() {
	var all []*rig.Sidecar
	for _, m := range p.members {
		all = append(all, m.Sidecar)
	}
	rig.Eventually(p.t, "the pool is whole", func() bool { return len(all[0].Status(p.t).Members) == sidecars })
	for _, q := range p.queues {
		rig.AwaitBalance(p.t, q.name, all...)
	}
}

func (p *pool) judge(faults map[Kind]int) []QueueSummary {
	_, breaches := p.journal.read()
	for _, breach := range breaches {
		p.t.Errorf("%s", breach)
	}
	for _, m := range p.members {
		m.keepCounts()
	}
	// From RabbitMQ 4.3, a classic queue does not flag what was unacked when its node stopped in order.
	losesFlags := faults[RestartNode] > 0 && p.vhost.Broker.AtLeast(4, 3, 0)
	var summaries []QueueSummary
	for _, q := range p.queues {
		s := QueueSummary{Name: q.name, Counts: q.history.Counts()}
		for _, m := range p.members {
			s.Late, s.Lent = s.Late+m.late[q.name], s.Lent+m.lent[q.name]
		}
		if q.name == hot && s.Lent == 0 {
			p.t.Errorf("the hot queue lent nothing, so the run proves too little")
		}
		var except []traffic.Rule
		if losesFlags && (q.name == "classic" || slices.Contains(migrants, q.name)) {
			except = append(except, traffic.Flagged)
		}
		q.history.CheckUnderFaults(named{p.t, q.name}, except...)
		if q.consumer.Async {
			s.Rejected = q.history.CheckOutcomes(named{p.t, q.name})
		}
		summaries = append(summaries, s)
	}
	return summaries
}

// quiet keeps the rig from printing the ends of logs, as the soak saves them whole.
type quiet struct{ rig.T }

func (quiet) Failed() bool { return false }

// named says which queue a failure is about.
type named struct {
	rig.T
	queue string
}

func (n named) Errorf(format string, args ...any) { n.T.Errorf(n.queue+": "+format, args...) }
