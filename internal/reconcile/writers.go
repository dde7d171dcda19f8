package reconcile

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
)

const (
	// writerPatience is how long a change waits before it asks whether its writers
	// live. Asking costs a line in the broker's log each time.
	writerPatience = 500 * time.Millisecond
	// A cluster can keep a life queue whose connection has gone. A writer that has answered
	// nothing for this many of its heartbeats is long past its lease, or has heard of the change.
	silentHeartbeats = 4
	answerPatience   = 2 * time.Second
)

// writerWatch finds the writers that a change need not wait for, and fences them.
type writerWatch struct {
	// askedAt is when the change last began to wait for its writers.
	askedAt time.Time
	// dead is from this round's look at the life queues.
	dead []string
	// silentSince has, for each writer, when it was first asked in vain after its last answer.
	silentSince map[string]time.Time
}

func (w *writerWatch) look(v View, writers []string) []Action {
	if w.askedAt.IsZero() {
		w.askedAt = v.Now
	}
	if v.Now.Sub(w.askedAt) < writerPatience {
		return nil
	}
	w.askedAt = v.Now
	return []Action{CheckWriters{writers}}
}

// ask turns to the writers whose life queue exists. The first release answers nothing, so it is not asked.
func (w *writerWatch) ask(v View, dead DeadWriters) []Action {
	w.dead = dead
	living := slices.DeleteFunc(v.Layout.AwaitedWriters(), func(writer string) bool {
		return slices.Contains(dead, writer) || writer == v.Writer || layout.HeartbeatOf(writer) == 0
	})
	if len(living) == 0 {
		return fence(v.Layout, dead)
	}
	return []Action{AskWriters{living, answerPatience}}
}

func (w *writerWatch) judge(v View, silent SilentWriters) []Action {
	earlier, dead := w.silentSince, w.dead
	w.silentSince = map[string]time.Time{}
	for _, writer := range silent {
		since, known := earlier[writer]
		if !known {
			since = v.Now
		}
		w.silentSince[writer] = since
		if v.Now.Sub(since) >= silentHeartbeats*layout.HeartbeatOf(writer) {
			dead = append(dead, writer)
		}
	}
	return fence(v.Layout, dead)
}

// fence drops dead writers once the living ones have switched. It first closes the way into the
// old shards, so that the broker refuses what the dead still have under way. An unsharding needs that way itself.
func fence(l *layout.Layout, dead []string) (actions []Action) {
	if slices.ContainsFunc(l.AwaitedWriters(), func(writer string) bool { return !slices.Contains(dead, writer) }) {
		return nil
	}
	for _, old := range l.Olds() {
		if len(old.Writers) > 0 && old.Generation.Traits().Exchanges && !l.Unsharding() {
			actions = append(actions, CutOff{&old.Generation})
		}
	}
	return append(actions, dropWriters(dead)...)
}

func dropWriters(dead []string) []Action {
	if len(dead) == 0 {
		return nil
	}
	return []Action{Append{layout.Gone{Writers: dead}}}
}
