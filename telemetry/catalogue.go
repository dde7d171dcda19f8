package telemetry

import "github.com/shardproxy/shardproxy/internal/status"

type metricKind int

const (
	gauge metricKind = iota
	counter
)

// reportMetric is a metric that is read from a part of the report.
type reportMetric[T any] struct {
	name, unit string
	kind       metricKind
	help       string
	// value is negative when it is not known, which leaves the series out.
	value func(*T) float64
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

var memberMetrics = []reportMetric[status.Report]{
	{"shardproxy.ready", "", gauge, "1 when this sidecar can serve apps.",
		func(r *status.Report) float64 { return oneIf(r.Ready) }},
	{"shardproxy.members", "{member}", gauge, "Members of the pool that this sidecar knows, itself included.",
		func(r *status.Report) float64 { return float64(r.Members) }},
	{"shardproxy.connections", "{connection}", gauge, "Open app connections.",
		func(r *status.Report) float64 { return float64(r.Connections) }},
	{"shardproxy.memory.used", "By", gauge, "The part of the memory budget that messages take.",
		func(r *status.Report) float64 { return float64(r.MemoryBytes) }},
}

var problemMetrics = []reportMetric[int]{
	{"shardproxy.problems", "{problem}", gauge, "Problems that this sidecar reports, by code.",
		func(count *int) float64 { return float64(*count) }},
}

var queueProblemMetrics = []reportMetric[status.Problem]{
	{"shardproxy.queue.problem", "", gauge, "1 while this sidecar reports the problem of this code for the queue.",
		func(*status.Problem) float64 { return 1 }},
}

var queueMetrics = []reportMetric[status.QueueReport]{
	{"shardproxy.queue.stuck.messages", "{message}", gauge, "Messages that an app has held for five seconds, or has handed back.",
		func(q *status.QueueReport) float64 { return float64(q.StuckMessages) }},
	{"shardproxy.queue.inlet_lag.messages", "{message}", gauge, "Messages that this sidecar knows to be in the inlet, or on their way from it.",
		func(q *status.QueueReport) float64 { return float64(q.InletBacklog + int64(q.InletHeld)) }},
	{"shardproxy.queue.paused", "", gauge, "1 while all deliveries of the queue are paused.",
		func(q *status.QueueReport) float64 { return oneIf(q.IsPaused()) }},
	{"shardproxy.queue.consumers", "{consumer}", gauge, "App consumers on this sidecar.",
		func(q *status.QueueReport) float64 { return float64(q.Consumers) }},
	{"shardproxy.queue.idle_consumers", "{consumer}", gauge, "App consumers that hold no message.",
		func(q *status.QueueReport) float64 { return float64(q.IdleConsumers) }},
	{"shardproxy.queue.skew", "", gauge, "How many times its fair share of this sidecar's publishes the busiest shard has had.",
		currentSkew},
	{"shardproxy.queue.generations", "{generation}", gauge, "Layouts that still have shards.",
		func(q *status.QueueReport) float64 { return float64(len(q.Generations)) }},
	{"shardproxy.queue.change_blockers", "{blocker}", gauge, "Things that a layout change waits for.",
		func(q *status.QueueReport) float64 { return float64(len(q.Blockers)) }},
	{"shardproxy.queue.handovers", "{handover}", counter, "Shards handed to another member.",
		func(q *status.QueueReport) float64 { return float64(q.Handovers) }},
	{"shardproxy.queue.keyless", "{message}", counter, "Messages with no key, which are spread without order.",
		func(q *status.QueueReport) float64 { return float64(q.Keyless) }},
	{"shardproxy.queue.late", "{message}", counter, "Messages that reached an old shard after it was drained.",
		func(q *status.QueueReport) float64 { return float64(q.Late) }},
	{"shardproxy.queue.parked", "{message}", counter, "Messages moved to the parking queue.",
		func(q *status.QueueReport) float64 { return float64(q.Parked) }},
	{"shardproxy.queue.dead_lettered", "{message}", counter, "Messages sent to the app's dead-letter exchange.",
		func(q *status.QueueReport) float64 { return float64(q.DeadLettered) }},
	{"shardproxy.queue.inlet_forwarded", "{message}", counter, "Messages forwarded from the inlet to the shards.",
		func(q *status.QueueReport) float64 { return float64(q.InletForwarded) }},
	{"shardproxy.queue.inlet_bypassed", "{message}", counter, "Publishes that this sidecar could not hash, and left to the inlet.",
		func(q *status.QueueReport) float64 { return float64(q.InletBypassed) }},
	{"shardproxy.queue.overtaken", "{event}", counter, "Times that stream retention removed unread messages.",
		func(q *status.QueueReport) float64 { return float64(q.Overtaken) }},
}

func currentSkew(q *status.QueueReport) float64 {
	if len(q.Generations) == 0 {
		return 0
	}
	return q.Generations[len(q.Generations)-1].Skew()
}

func published(s *status.ShardReport) float64 { return float64(s.Published) }
func delivered(s *status.ShardReport) float64 { return float64(s.Delivered) }

var shardMetrics = []reportMetric[status.ShardReport]{
	{"shardproxy.shard.published", "{message}", counter, "Messages published to the shard.", published},
	{"shardproxy.shard.delivered", "{message}", counter, "Deliveries to apps.", delivered},
	{"shardproxy.shard.lent", "{message}", counter, "Those of the deliveries that other sidecars made.",
		func(s *status.ShardReport) float64 { return float64(s.Lent) }},
	{"shardproxy.shard.settled", "{message}", counter, "Messages that apps settled.",
		func(s *status.ShardReport) float64 { return float64(s.Settled) }},
	{"shardproxy.shard.lag.messages", "{message}", gauge, "Unsettled messages that this sidecar knows of: backlog, buffered and unacked.",
		func(s *status.ShardReport) float64 { return float64(max(s.Backlog, 0) + int64(s.Buffered+s.Unacked)) }},
	{"shardproxy.shard.lag", "s", gauge, "Age of the oldest unsettled message in this sidecar.",
		func(s *status.ShardReport) float64 { return max(s.OldestSeconds, 0) }},
	{"shardproxy.shard.backlog", "{message}", gauge, "Messages in the broker that no reader has taken.",
		func(s *status.ShardReport) float64 { return float64(s.Backlog) }},
	{"shardproxy.shard.buffered", "{message}", gauge, "Messages that wait in this sidecar.",
		func(s *status.ShardReport) float64 { return float64(s.Buffered) }},
	{"shardproxy.shard.unacked", "{message}", gauge, "Messages that apps hold.",
		func(s *status.ShardReport) float64 { return float64(s.Unacked) }},
	{"shardproxy.shard.blocked", "s", gauge, "How long an app has held the oldest unacked message.",
		func(s *status.ShardReport) float64 { return s.BlockedSeconds }},
	{"shardproxy.shard.held", "", gauge, "1 when this sidecar is subscribed as the shard's owner.",
		func(s *status.ShardReport) float64 { return oneIf(s.Role.Holds()) }},
	{"shardproxy.shard.reader_active", "", gauge, "1 when the broker delivers the shard to this sidecar.",
		func(s *status.ShardReport) float64 { return oneIf(s.Role.Reads()) }},
	{"shardproxy.shard.paused", "", gauge, "1 while the queue, or a key of the shard, is paused.",
		func(s *status.ShardReport) float64 { return oneIf(s.Paused) }},
	{"shardproxy.shard.gated", "", gauge, "1 while the shard waits for older shards to drain.",
		func(s *status.ShardReport) float64 { return oneIf(s.Role == status.RoleGated) }},
}

// These repeat two counters under the messaging conventions' names and attributes.
var (
	sentMetrics = []reportMetric[status.ShardReport]{
		{"messaging.client.sent.messages", "{message}", counter, "Messages sent to the broker.", published},
	}
	consumedMetrics = []reportMetric[status.ShardReport]{
		{"messaging.client.consumed.messages", "{message}", counter, "Messages delivered to apps.", delivered},
	}
)
