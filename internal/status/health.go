package status

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Health is the state of a shard or a queue in one word.
type Health string

// The health words.
const (
	// HealthDrained is an old shard that was read to its end.
	HealthDrained Health = "drained"
	// HealthOK has a holder that keeps up.
	HealthOK Health = "ok"
	// HealthIdle has no consumers, and no message is known to wait.
	HealthIdle Health = "idle"
	// HealthGated waits for older shards to drain.
	HealthGated Health = "gated"
	// HealthPaused has deliveries that an operator has stopped.
	HealthPaused Health = "paused"
	// HealthLagging is read, but is behind.
	HealthLagging Health = "lagging"
	// HealthNoConsumers has messages, and the queue has no consumers.
	HealthNoConsumers Health = "no-consumers"
	// HealthLooping has a message that apps keep handing back.
	HealthLooping Health = "looping"
	// HealthBlocked has a message that an app has held for long.
	HealthBlocked Health = "blocked"
	// HealthUnread is not being read although the queue has consumers.
	HealthUnread Health = "unread"
)

var bestToWorst = []Health{
	HealthDrained, HealthOK, HealthIdle, HealthGated, HealthPaused, HealthLagging, HealthNoConsumers, HealthLooping, HealthBlocked, HealthUnread,
}

// Severity orders health words: the worse, the higher.
func (h Health) Severity() int { return slices.Index(bestToWorst, h) }

const (
	laggingMessages = 1000
	laggingSeconds  = 30
	blockedSeconds  = 30
	// maxNamedShards keeps a sentence about many shards readable.
	maxNamedShards = 8
)

func (s *Shard) judge(q *Queue) Health {
	switch consumers := q.Consumers; {
	case s.Drained && s.Lag == 0:
		return HealthDrained
	case s.BlockedSeconds >= blockedSeconds:
		return HealthBlocked
	case s.Looping:
		return HealthLooping
	case q.IsPaused():
		return HealthPaused
	case consumers == 0 && !s.Role.Reads() && s.Lag > 0:
		return HealthNoConsumers
	case consumers == 0 && !s.Role.Holds():
		return HealthIdle
	case s.Role == RoleGated:
		return HealthGated
	case !s.Role.Holds(), !s.Role.Reads() && s.Backlog > 0:
		return HealthUnread
	case s.Paused:
		return HealthPaused
	case s.Lag >= laggingMessages, s.Lag > 0 && s.LagSeconds >= laggingSeconds:
		return HealthLagging
	}
	return HealthOK
}

// judgeInlet is the queue's health as far as its inlet tells.
func (q *Queue) judgeInlet() Health {
	switch {
	case q.IsPaused():
		return HealthPaused
	case q.InletLag > 0 && q.Consumers == 0:
		return HealthNoConsumers
	case q.InletLag >= laggingMessages:
		return HealthLagging
	}
	return HealthOK
}

// Age writes a number of seconds for people: 0.4s, 12s, 3m20s.
func Age(seconds float64) string {
	if seconds < 1 {
		return fmt.Sprintf("%.1fs", seconds)
	}
	const century = 100 * 365 * 24 * 3600 // A wild timestamp must not overflow a Duration.
	return (time.Duration(min(seconds, century)) * time.Second).String()
}

// problems names what only the whole pool's view can show.
func (q *Queue) problems() []Problem {
	var found []Problem
	add := func(code, cause, remedy string) {
		if q.Group != "" {
			cause = fmt.Sprintf("in group %s, %s", q.Group, cause)
		}
		found = append(found, Problem{Code: code, VHost: q.VHost, Queue: q.Name, Cause: cause, Remedy: remedy})
	}
	if q.Consumers == 0 && q.Lag > 0 && !q.IsPaused() {
		add("no-consumers", fmt.Sprintf("the queue has no consumers and a lag of %d", q.Lag),
			"start an app that consumes it through a sidecar")
	}
	if shards := q.nameShards(HealthUnread, func(*Shard) string { return "" }); shards != "" {
		add("shard-unread", "the queue has consumers, but nobody reads "+shards,
			"this is brief in a hand-over; if it lasts, read the members' logs and look for a consumer outside this pool")
	}
	heldFor := func(s *Shard) string {
		return fmt.Sprintf(" (%s on %s)", Age(s.BlockedSeconds), cmp.Or(s.BlockedAt, s.Holder))
	}
	if shards := q.nameShards(HealthBlocked, heldFor); shards != "" {
		add("shard-blocked", "an app holds a message unacked on "+shards,
			"make the app ack or reject it, restart the app, or run `shardproxy park NAME`; later messages of its key wait behind it")
	}
	return found
}

// nameShards lists the shards of one health, or returns "" when there is none.
func (q *Queue) nameShards(health Health, detail func(*Shard) string) string {
	var names []string
	for g, generation := range q.Generations {
		for i := range generation.Shards {
			if shard := &generation.Shards[i]; shard.Health == health {
				name := strconv.Itoa(shard.Index)
				if g < len(q.Generations)-1 {
					name += " of generation " + generation.ID
				}
				names = append(names, name+detail(shard))
			}
		}
	}
	for i := range q.SetAside {
		if side := &q.SetAside[i]; side.Health == health {
			names = append(names, fmt.Sprintf("%d's side queue%s", side.From, detail(&side.Shard)))
		}
	}
	switch {
	case len(names) == 0:
		return ""
	case len(names) == 1:
		return "shard " + names[0]
	case len(names) > maxNamedShards:
		return fmt.Sprintf("shards %s and %d more", strings.Join(names[:maxNamedShards], ", "), len(names)-maxNamedShards)
	}
	return "shards " + strings.Join(names, ", ")
}
