package layout

import (
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

// Record is one entry of the control log. Applying one twice does no harm.
// Its JSON tags are the stored form; encoding.go adds the version and the kind's name.
type Record interface {
	// apply gets a shallow copy of the state, and replaces the slices and maps that it changes.
	apply(*State) error
}

// Records about the log itself.
type (
	// Init gives the vhost its secret. The first one counts.
	Init struct {
		Secret []byte `json:"secret,omitempty"`
	}
	// Snapshot holds the state after the record at offset Through.
	Snapshot struct {
		Through int64  `json:"through,omitempty"`
		State   *State `json:"state,omitempty"`
	}
	// Restore gives a log the state that a deleted one had. With Afresh the log
	// first forgets its own state, whose start is gone.
	Restore struct {
		Snapshot
		Afresh bool `json:"afresh,omitempty"`
	}
	// Peer announces a gossip address.
	Peer struct {
		Address string `json:"address,omitempty"`
	}
	// Note stores a small value that every sidecar can read. An empty value removes it.
	Note struct {
		Key   string `json:"key,omitempty"`
		Value []byte `json:"value,omitempty"`
	}
)

// Ping changes nothing. Whoever reads it has read all that came before.
func Ping() Note { return Note{Key: "ping"} }

// SnapshotRequest asks the running sidecars for a snapshot. To a release that
// does not answer, it is the removal of a note that never existed.
func SnapshotRequest() Note { return Note{Key: "snapshot"} }

// Records about writers, the sidecars that may publish.
type (
	// Register adds a writer. It inherits the duties of those in Gone, which were the same process.
	Register struct {
		Writer string   `json:"writer,omitempty"`
		Gone   []string `json:"gone,omitempty"`
	}
	// Gone removes writers that can no longer publish.
	Gone struct {
		Writers []string `json:"gone,omitempty"`
	}
)

// Ref names a generation of a queue.
type Ref struct {
	Queue      string `json:"queue,omitempty"`
	Generation string `json:"generation,omitempty"`
}

// The records of a layout change, in their usual order. From Switched to Retire, the Ref is the old generation.
type (
	// Propose announces a generation before its shards are made, so that they are removed if it never opens.
	Propose struct {
		*Proposal `json:"proposal,omitempty"`
	}
	// Open makes the proposed generation current.
	Open struct {
		Generation string `json:"generation,omitempty"`
	}
	// Abandon gives up the proposed generation.
	Abandon Open
	// Switched says that the broker has confirmed all that a writer sent to the old shards.
	Switched struct {
		Ref
		Writer string `json:"writer,omitempty"`
	}
	// Read says that a group has read some old shards to their end, in one of the two rounds.
	Read struct {
		Ref
		Group  string `json:"group,omitempty"`
		Round  int    `json:"round,omitempty"`
		Shards []int  `json:"shards,omitempty"`
	}
	// Force lets consumers read the new shards before the old ones are drained. Its Ref is the newest old generation.
	Force struct{ Ref }
	// Cut says that nothing can be published to the old shards any more.
	Cut struct{ Ref }
	// Retire drops the old generation, once it is finished.
	Retire struct{ Ref }
	// Release gives up a kept generation.
	Release struct{ Ref }
	// Swept says that a discarded generation is gone from the broker.
	Swept Open
)

// Proposal is a generation that is being made.
type Proposal struct {
	Queue string `json:"queue"`
	// From is the generation to replace, or "" for a queue's first layout.
	From string `json:"from,omitempty"`
	Spec Spec   `json:"spec"`
	// Before is where a first layout's earlier messages are.
	Before *routing.Generation `json:"before,omitempty"`
	Finer  bool                `json:"finer,omitempty"`
	Forced bool                `json:"forced,omitempty"`
	At     time.Time           `json:"at"`
	// Supersedes lets it open while another change is under way, and Cancels says that it undoes that one.
	// The first release knows neither, so they are set only when they are needed.
	Supersedes bool `json:"supersedes,omitempty"`
	Cancels    bool `json:"cancels,omitempty"`
}

// The records of a swap of inlets. The last three need only the swap's ID.
type (
	// BeginSwap starts a swap under the current generation.
	BeginSwap struct {
		Ref
		Swap *Swap `json:"swap,omitempty"`
	}
	// Seal stops the forwarding, so that the broker's counts leave nothing out.
	Seal struct {
		Queue string `json:"queue,omitempty"`
		Swap  *Swap  `json:"swap,omitempty"`
	}
	// Unseal resumes the forwarding.
	Unseal Seal
	// Swapped says that the old inlets are unbound and empty.
	Swapped Seal
)

// The other records about one queue.
type (
	// Delete removes a queue. Its Ref has the layout's ID.
	Delete struct{ Ref }
	// Amend replaces the spec where no message has to move: inlets, settings, and more queues of the plugin.
	Amend struct {
		Queue string `json:"queue,omitempty"`
		Spec  *Spec  `json:"spec,omitempty"`
	}
	// AddGroup makes layout changes wait for a group. With an epoch, it resets the group's positions.
	AddGroup struct {
		Queue string `json:"queue,omitempty"`
		Group string `json:"group,omitempty"`
		Epoch string `json:"key,omitempty"`
	}
	// RemoveGroup forgets a group.
	RemoveGroup struct {
		Queue string `json:"queue,omitempty"`
		Group string `json:"group,omitempty"`
	}
	// Lock gives a writer the queue's exclusive consumer.
	Lock struct {
		Queue  string `json:"queue,omitempty"`
		Writer string `json:"writer,omitempty"`
	}
	// Unlock undoes a Lock.
	Unlock Lock
	// Purged records a purge. Its Ref has the layout's ID.
	Purged struct {
		Ref
		Purge *Purge `json:"purge,omitempty"`
	}
	// Failed records counts of failed deliveries. A count of 0 forgets one.
	Failed struct {
		Queue    string    `json:"queue,omitempty"`
		Failures []Failure `json:"failures,omitempty"`
	}
)
