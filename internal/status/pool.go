package status

import "time"

// Format is the version of Pool's JSON. Fields may be added within a version.
const Format = 1

// Pool is the whole pool in one picture: the document at /status.json.
type Pool struct {
	Format int `json:"format"`
	// Time is when the reports were gathered, for working out rates. Merge leaves it unset.
	Time     time.Time     `json:"time,omitzero"`
	Members  []Member      `json:"members"`
	Queues   []Queue       `json:"queues"`
	Problems []PoolProblem `json:"problems"`
	// Hidden is set when keys were left out, and says how to see them.
	Hidden string `json:"hidden,omitempty"`
}

// Member is a sidecar that answered.
type Member struct {
	Name        string `json:"name"`
	Address     string `json:"address,omitempty"`
	Version     string `json:"version"`
	Ready       bool   `json:"ready"`
	Stopping    bool   `json:"stopping,omitempty"`
	Connections int    `json:"connections"`
	Consumers   int    `json:"consumers"`
	// Shards counts the shards that it holds.
	Shards      int   `json:"shards"`
	MemoryBytes int64 `json:"memory_bytes"`
}

// PoolProblem is a problem and the members that report it. One that only the
// whole picture shows has no members.
type PoolProblem struct {
	Problem
	Members []string `json:"members,omitempty"`
}

// Queue is a sharded queue, or one group's view of a sharded stream.
type Queue struct {
	VHost string `json:"vhost"`
	Name  string `json:"name"`
	Group string `json:"group,omitempty"`
	Kind  string `json:"kind"`
	Order string `json:"order"`
	// Health is that of its worst shard.
	Health        Health `json:"health"`
	Consumers     int    `json:"consumers"`
	IdleConsumers int    `json:"idle_consumers"`
	Flow
	// InletLag is the part of the lag that has yet to reach a shard.
	InletLag int64 `json:"inlet_lag,omitempty"`
	// Stuck has the oldest of the StuckMessages that an app has held for long, or has handed back.
	Stuck         []Message `json:"stuck,omitempty"`
	StuckMessages int       `json:"stuck_messages,omitempty"`
	Pauses        []Pause   `json:"pauses,omitempty"`
	// Skew is how many times its fair share the busiest shard of the newest
	// generation has had: 1 is even, and 0 means no traffic.
	Skew float64 `json:"skew"`
	// Generations runs from the oldest to the one that takes publishes.
	Generations []Generation `json:"generations"`
	Change      *Change      `json:"change,omitempty"`
	// SetAside lists the keys whose messages wait in side queues. They are part of the lag.
	SetAside []Side `json:"set_aside,omitempty"`
	// HotKeys are the commonest of the KeyedMessages that readers saw lately.
	HotKeys       []HotKey `json:"hot_keys,omitempty"`
	KeyedMessages uint64   `json:"keyed_messages"`
	Advice        *Advice  `json:"advice,omitempty"`
	Inflow        Inflow   `json:"inflow,omitzero"`

	Keyless        uint64 `json:"keyless"`
	Late           uint64 `json:"late"`
	Parked         uint64 `json:"parked"`
	DeadLettered   uint64 `json:"dead_lettered"`
	InletForwarded uint64 `json:"inlet_forwarded"`
	InletBypassed  uint64 `json:"inlet_bypassed"`
	Handovers      uint64 `json:"handovers"`
	Overtaken      uint64 `json:"overtaken"`
}

// Flow is what has passed through a shard or a queue, and what waits in it.
// The counters are sums over the members, each from its own start.
type Flow struct {
	Published uint64 `json:"published"`
	Delivered uint64 `json:"delivered"`
	Settled   uint64 `json:"settled"`
	// Lent counts those of the deliveries that a member other than the holder made.
	Lent uint64 `json:"lent"`
	// Lag counts the messages that are not settled: backlog, buffered and unacked. A queue's includes its inlet.
	Lag int64 `json:"lag"`
	// LagSeconds is the age of the oldest of them that a member has read.
	LagSeconds float64 `json:"lag_seconds"`
}

func (f *Flow) add(other Flow) {
	f.Published += other.Published
	f.Delivered += other.Delivered
	f.Settled += other.Settled
	f.Lent += other.Lent
	f.Lag += other.Lag
	f.LagSeconds = max(f.LagSeconds, other.LagSeconds)
}

// Generation is one layout of a queue.
type Generation struct {
	ID      string  `json:"id"`
	Backend string  `json:"backend"`
	Key     string  `json:"key"`
	Weights []int   `json:"weights,omitempty"`
	Stream  string  `json:"stream,omitempty"`
	Shards  []Shard `json:"shards"`
}

// Shard is one shard, as all members together see it.
type Shard struct {
	Index  int    `json:"index"`
	Name   string `json:"name"`
	Health Health `json:"health"`
	// Holder is the member that is active or draining, else the owner, and Role
	// says which. With no holder, Role is gated or none.
	Holder   string   `json:"holder,omitempty"`
	Role     Role     `json:"role"`
	Standbys []string `json:"standbys,omitempty"`
	Drained  bool     `json:"drained,omitempty"`
	Paused   bool     `json:"paused,omitempty"`
	Looping  bool     `json:"looping,omitempty"`
	Flow
	// Backlog is -1 when no member knows it.
	Backlog        int64   `json:"backlog"`
	Buffered       int     `json:"buffered"`
	Unacked        int     `json:"unacked"`
	BlockedSeconds float64 `json:"blocked_seconds"`
	// BlockedAt is the member whose app has held a message for that long, if it is not the holder.
	BlockedAt string `json:"blocked_at,omitempty"`
	// Loans are the messages that other members have now. They are among Buffered and Unacked too.
	Loans []Loan `json:"loans,omitempty"`
}

// Loan is what one member has borrowed of a shard.
type Loan struct {
	Member   string `json:"member"`
	Messages int    `json:"messages"`
}

// Change is a layout change that has not finished.
type Change struct {
	// From and To are generation ids.
	From []string `json:"from"`
	To   string   `json:"to"`
	// Drained of the old generations' Shards are done; Remaining is their lag.
	Shards    int      `json:"shards"`
	Drained   int      `json:"drained"`
	Remaining int64    `json:"remaining"`
	Blockers  []string `json:"blockers,omitempty"`
}

// Advice is the remedy that fits an uneven or lagging queue.
type Advice struct {
	Remedy Remedy `json:"remedy"`
	Reason string `json:"reason"`
	// Command is quoted for a shell. URL and SPEC are for the reader to fill in.
	Command string `json:"command,omitempty"`
}

// Remedy is a kind of advice.
type Remedy string

// The remedies.
const (
	MoreConsumers Remedy = "more-consumers"
	MoreShards    Remedy = "more-shards"
	FinerKey      Remedy = "finer-key"
	// FreeKey is for a key that is set aside behind a stuck message.
	FreeKey Remedy = "free-key"
)

// Holds reports whether a member in this role is the shard's holder.
func (r Role) Holds() bool { return r == RoleOwner || r.Reads() }

// Reads reports whether the broker is known to deliver to a member in this role.
func (r Role) Reads() bool { return r == RoleActive || r == RoleDraining }
