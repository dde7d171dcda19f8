// Package status describes what a sidecar is doing, and merges the reports of
// a pool's members into one picture.
package status

// Report is one member's own account of itself. Counters run from its start.
type Report struct {
	Member      string `json:"member"`
	Address     string `json:"address,omitempty"`
	Version     string `json:"version"`
	Ready       bool   `json:"ready"`
	Stopping    bool   `json:"stopping,omitempty"`
	Members     int    `json:"members"`
	Connections int    `json:"connections"`
	// MemoryBytes is how much of the memory budget is in use.
	MemoryBytes int64         `json:"memory_bytes"`
	Queues      []QueueReport `json:"queues"`
	Problems    []Problem     `json:"problems,omitempty"`
}

// Problem is something that an operator should know, with its remedy.
type Problem struct {
	// Code is stable, such as "control-log-unavailable" or "not-sharded".
	Code   string `json:"code"`
	VHost  string `json:"vhost,omitempty"`
	Queue  string `json:"queue,omitempty"`
	Cause  string `json:"cause"`
	Remedy string `json:"remedy,omitempty"`
}

// QueueReport is one member's part in one sharded queue. A stream that several
// groups read has one report for each; the first carries the publish counters.
type QueueReport struct {
	VHost string `json:"vhost"`
	Name  string `json:"name"`
	Group string `json:"group,omitempty"`
	Kind  string `json:"kind"`
	Order string `json:"order"`
	// Consumers counts this member's app consumers, and IdleConsumers those of
	// them that hold no message.
	Consumers     int `json:"consumers"`
	IdleConsumers int `json:"idle_consumers"`
	// Generations runs from the oldest to the one that takes publishes.
	Generations []GenerationReport `json:"generations"`
	Sides       []SideReport       `json:"sides,omitempty"`
	// Blockers says what a layout change waits for, in plain words.
	Blockers []string `json:"blockers,omitempty"`
	// HotKeys are the keys that this member's readers saw most of lately, out
	// of KeyedMessages. While nobody consumes, they are those that it has published.
	HotKeys       []HotKey `json:"hot_keys,omitempty"`
	KeyedMessages uint64   `json:"keyed_messages"`

	// Stuck has the worst of the StuckMessages that an app has held for long, or has handed back.
	Stuck         []Message `json:"stuck,omitempty"`
	StuckMessages int       `json:"stuck_messages,omitempty"`
	Pauses        []Pause   `json:"pauses,omitempty"`

	Inflow Inflow `json:"inflow,omitzero"`
	// InletBacklog is what waits in the inlet as last polled, and InletHeld what this member has read of it.
	InletBacklog int64 `json:"inlet_backlog,omitempty"`
	InletHeld    int   `json:"inlet_held,omitempty"`

	Keyless        uint64 `json:"keyless"`
	Late           uint64 `json:"late"`
	Parked         uint64 `json:"parked"`
	DeadLettered   uint64 `json:"dead_lettered"`
	InletForwarded uint64 `json:"inlet_forwarded"`
	// InletBypassed counts publishes that this sidecar left to the inlet.
	InletBypassed uint64 `json:"inlet_bypassed"`
	Handovers     uint64 `json:"handovers"`
	// Overtaken counts the times that retention removed unread messages.
	Overtaken uint64 `json:"overtaken"`
}

// HotKey is a frequent key, cut to a length fit for display.
type HotKey struct {
	Key   string `json:"key"`
	Shard int    `json:"shard"`
	Count uint64 `json:"count"`
}

// GenerationReport is one member's part in one generation.
type GenerationReport struct {
	ID      string `json:"id"`
	Backend string `json:"backend"`
	Key     string `json:"key"`
	Weights []int  `json:"weights,omitempty"`
	// Stream is the super stream's name.
	Stream string        `json:"stream,omitempty"`
	Shards []ShardReport `json:"shards"`
}

// Role is what a member does for a shard.
type Role string

// The roles.
const (
	// RoleNone has no subscription.
	RoleNone Role = "none"
	// RoleGated waits for older shards to drain.
	RoleGated Role = "gated"
	// RoleStandby waits in line behind the owner.
	RoleStandby Role = "standby"
	// RoleOwner is subscribed as the assigned owner. It has had no delivery,
	// which on a queue is the only proof of being active.
	RoleOwner Role = "owner"
	// RoleActive is being delivered to.
	RoleActive Role = "active"
	// RoleDraining waits for the app's acks before it lets go.
	RoleDraining Role = "draining"
)

// ShardReport is one member's part in one shard.
type ShardReport struct {
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Drained marks a shard of an old generation that was read to its end.
	Drained bool `json:"drained,omitempty"`
	// Paused says that the queue or a key of this shard is, and Looping that a message keeps coming back.
	Paused  bool `json:"paused,omitempty"`
	Looping bool `json:"looping,omitempty"`

	Published uint64 `json:"published"`
	Delivered uint64 `json:"delivered"`
	Settled   uint64 `json:"settled"`
	// Backlog is what the broker holds and no reader has taken, as last polled.
	// It is -1 when this member does not know.
	Backlog int64 `json:"backlog"`
	// Buffered waits in this sidecar, and Unacked is held by its apps.
	Buffered int `json:"buffered"`
	Unacked  int `json:"unacked"`
	// OldestSeconds is the age of the oldest unsettled message here: since it
	// was published when it has a timestamp, else since it was read.
	OldestSeconds float64 `json:"oldest_seconds"`
	// BlockedSeconds is how long an app has held the oldest unacked message.
	BlockedSeconds float64 `json:"blocked_seconds"`
	// BlockedAt is the member whose app that is, if the message is lent.
	BlockedAt string `json:"blocked_at,omitempty"`

	// Lent counts those of the deliveries that other members made. Loans counts the
	// messages that each has now, which are among Buffered and Unacked too.
	Lent  uint64         `json:"lent,omitempty"`
	Loans map[string]int `json:"loans,omitempty"`
}
