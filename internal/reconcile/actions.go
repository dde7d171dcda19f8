package reconcile

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Action is one of the types below. Package control carries them out, and so does the simulator.
type Action any

// Observation is the outcome of an action: Succeeded, Failed, or the answer that the action names.
type Observation any

type (
	// Succeeded is the outcome of an action that has no other answer.
	Succeeded struct{ Action Action }
	// Failed is the outcome of an action that may or may not have taken effect.
	Failed struct {
		Action Action
		Err    error
	}
)

// Actions that change something.
type (
	// Append adds a record to the control log. It fails when the log refuses the record.
	Append struct{ layout.Record }
	// Prepare makes the shards and the inlet of a proposal, and checks that the broker's limits leave room.
	Prepare struct{ Proposal *layout.Proposal }
	// MakeShards declares the shards that are missing. With InUse, they are being published to.
	MakeShards struct {
		Generation *routing.Generation
		Arguments  wire.Table
		InUse      bool
	}
	// ReadLog reads the control log to its end, to learn what has become of a generation whose shards are missing.
	ReadLog struct{ Generation string }
	// BindInlets makes and binds the inlets of an exchange layout.
	BindInlets struct{}
	// CutOff stops all publishing to a generation.
	CutOff struct{ Generation *routing.Generation }
	// DeleteShards removes a generation from the broker.
	DeleteShards struct{ Generation *routing.Generation }
	// DeleteFronts removes front queues that the control log does not track.
	DeleteFronts struct{ Queues []string }
	// MoveBindings turns a swap's bindings to its new inlet.
	MoveBindings struct{ Swap *layout.Swap }
	// RemoveSwitch deletes the exchanges through which those bindings were moved.
	RemoveSwitch struct{ Swap *layout.Swap }

	// Reshape names a generation, puts it into the proposal, and has an Opening open it.
	Reshape struct {
		Proposal layout.Proposal
		Shape    Shape
		// Mark starts the generation's ID.
		Mark routing.Mark
		// Later is what a queue that awaits its take-over is to become.
		Later *Shape
		// Facts are stated of a first layout.
		Facts []layout.Fact
	}

	// FindEnds starts a reader on each of these old shards, in the background. One that
	// reaches the end with no message before it appends the Read for its shard.
	FindEnds struct{ Read layout.Read }
	// MoveBacklog starts a Move in the background.
	MoveBacklog struct{}

	// Report raises a problem of the queue, or with no cause ends it.
	Report struct{ Code, Cause, Remedy string }
	// InletCaughtUp tells the forwarder whether the real queue's messages have all just arrived.
	InletCaughtUp bool
)

// Actions that look, each followed by its answer.
type (
	// CheckWriters asks which of these writers have lost their life queue.
	CheckWriters struct{ Writers []string }
	// DeadWriters can publish no more.
	DeadWriters []string

	// AskWriters sends each a notice, and waits for the answers.
	AskWriters struct {
		Writers  []string
		Patience time.Duration
	}
	// SilentWriters have not answered, although this member's own notices arrive.
	SilentWriters []string

	// CountShards counts the shards of a Read, for its group.
	CountShards struct {
		Source   backend.Shards
		Position string
		Read     layout.Read
	}
	// ShardsCounted has a backlog for each of those shards.
	ShardsCounted struct {
		CountShards
		Backlogs []backend.Backlog
	}

	// CountInlets adds up the old inlets of a swap.
	CountInlets struct{ Swap *layout.Swap }
	// InletsCounted leaves out the messages that a reader holds.
	InletsCounted struct {
		CountInlets
		Messages, Consumers int
	}

	// ProveEmpty asks the old inlets of a swap for a message.
	ProveEmpty struct{ Swap *layout.Swap }
	// ProvedEmpty is the answer when none had one. Otherwise the action only succeeds.
	ProvedEmpty ProveEmpty

	// CountRealQueue looks at the real queue, and at the census of sidecars that read it, if there is one.
	CountRealQueue struct{ Queue, Generation, Census string }
	// RealQueueCounted counts the sidecars among the consumers.
	RealQueueCounted struct {
		CountRealQueue
		Messages, Consumers, Sidecars int
	}

	// CheckFence asks whether any sidecar holds the fence of the real queue, or of another inlet.
	CheckFence struct {
		Queue string
		// Consumers is what the last count showed, for the planner's own use.
		Consumers int
	}
	// CountLostNodes asks how many nodes are down on which a quorum queue may have had a forwarder.
	CountLostNodes struct {
		Queue string
		// Consumers is how many seem to bypass the sidecars, for the planner's own use.
		Consumers int
	}
	// LostNodesCounted has a Down of 0 when nothing tells.
	LostNodesCounted struct {
		CountLostNodes
		Down int
	}

	// FenceChecked has Fenced set when that cannot be ruled out.
	FenceChecked struct {
		CheckFence
		Fenced bool
	}
)

func countAll(l *layout.Layout, g *routing.Generation, group string) CountShards {
	return count(l, g, layout.Read{Group: group, Shards: new(l.ShardsOf(g)).All()})
}

func count(l *layout.Layout, g *routing.Generation, read layout.Read) CountShards {
	shards := l.ShardsOf(g)
	shards.Final = read.Round > 0
	return CountShards{shards, l.Position(&shards, read.Group), read}
}
