package routing

import (
	"strings"
	"time"
)

// Mark is the first character of a generation's ID, and says what kind of
// generation it is. The ID is part of every shard's name and of every record
// about the generation, so the mark cannot get lost. The rest of an ID is drawn
// from a-z and 2-7, which leaves these characters free.
type Mark string

// The marks. An ID without one belongs to shards that were given the queue's
// TTL, length limit and dead-letter exchange, or to a stream that keeps seven days.
const (
	// MarkBare is for shards that have none of the queue's settings, so that a
	// change of those settings needs no new shards.
	MarkBare Mark = "0"
	// MarkGuarded is for bare quorum shards on which a broker policy sets a
	// delivery limit. Their readers never hand messages back to them.
	MarkGuarded Mark = "1"
	// MarkAwaiting is for the real queue while consumers that bypass the sidecars
	// read it. It is sharded once they have left.
	MarkAwaiting Mark = "8"
	// MarkRolled is for a bare super stream that replaced another to free its disk.
	MarkRolled Mark = "9"
)

// Has reports whether the generation bears a mark.
func (g *Generation) Has(mark Mark) bool { return strings.HasPrefix(g.ID, string(mark)) }

// Bare reports whether the shards have none of the queue's settings.
func (g *Generation) Bare() bool { return g.Has(MarkBare) || g.Has(MarkGuarded) || g.Has(MarkRolled) }

// KeepsAll reports whether the generation is a super stream of ours with no retention.
func (g *Generation) KeepsAll() bool {
	return g.Traits().Positions && g.Bare() && !g.Attached && g.Stream.MaxAge == 0 && g.Stream.MaxBytes == 0
}

// UnmarkedMaxAge is the retention of a stream whose ID has no mark, and that was given none.
const UnmarkedMaxAge = 7 * 24 * time.Hour
