package parking

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// callTimeout bounds one step on the broker.
const callTimeout = 30 * time.Second

// Lot is the parked messages of one queue. It outlives the queue's layout.
type Lot struct {
	// Queue is the name that apps use.
	Queue     string
	Log       *controllog.Log
	Topology  *rabbit.Topology
	Publisher *queuebackend.Publisher
}

// Park returns nil once the broker has the messages.
func (l Lot) Park(ctx context.Context, messages ...*wire.Message) error {
	records := make([]record, len(messages))
	for i, m := range messages {
		records[i] = newRecord(kindMessage, *m)
	}
	return l.park(ctx, records)
}

// Adopt takes messages that were parked elsewhere, and puts them before those of Park.
func (l Lot) Adopt(ctx context.Context, messages []wire.Message) error {
	records := make([]record, len(messages))
	for i, m := range messages {
		records[i] = newRecord(kindEarly, m)
	}
	return l.park(ctx, records)
}

// Probe returns nil when the broker takes what is parked just now.
func (l Lot) Probe(ctx context.Context) error {
	return l.writeSoon(ctx, l.turn(), newPing())
}

func (l Lot) turn() int { return turnIn(l.Log.State(), l.Queue) }

// park needs no lock. A command ends a turn before it copies and deletes that turn's stream, so it
// copies all that was confirmed during the turn. If the turn ends during a write, park writes again.
func (l Lot) park(ctx context.Context, records []record) error {
	for {
		if err := l.Log.Ready(ctx); err != nil {
			return err
		}
		turn := l.turn()
		failure := l.write(ctx, turn, records...)
		// Only an append proves that the state is current, since a read may come from a replica that lags.
		if err := l.Log.Append(ctx, layout.Ping()); err != nil {
			return err
		}
		if l.turn() == turn {
			return failure
		}
	}
}

// writeSoon is write for a command, which must not wait out an alarm.
func (l Lot) writeSoon(ctx context.Context, turn int, records ...record) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err := l.write(ctx, turn, records...)
	if err != nil && l.Publisher.Blocked() {
		return fmt.Errorf("a memory or disk alarm on the broker blocks %q", StreamName(l.Queue, turn))
	}
	return err
}

func (l Lot) write(ctx context.Context, turn int, records ...record) error {
	stream := streamOf(l.Queue, turn)
	declaring, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := l.Topology.Do(declaring, stream.Declare); err != nil {
		return err
	}
	messages := make([]wire.Message, len(records))
	for i := range records {
		messages[i] = *records[i].encode()
	}
	// The call has a channel to itself, so a refusal fails nothing else of a sidecar's.
	return cmp.Or(l.Publisher.PublishAll(ctx, stream.Name, messages)...)
}
