package operate

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
)

const (
	// headStart lets the sidecars answer before the command takes their silence to mean anything.
	headStart = 500 * time.Millisecond
	// A lull is this part of the command's patience. A shard must look empty for that long, since a message on its
	// way to a reader shows nowhere. A reader that gets no further for that long ends a look, which is cheap to repeat.
	lullsInPatience = 5
)

// Reach says how far a command got in one shard.
type Reach struct {
	Generation string `json:"generation"`
	Shard      int    `json:"shard"`
	// SetAside says that this is a side queue, which has one key of that shard.
	SetAside bool `json:"set_aside,omitempty"`
	// Seen counts the messages that it has looked at, and Unseen those that wait on the broker behind them.
	Seen   int   `json:"seen"`
	Unseen int64 `json:"unseen"`
	// Limit says why it got no further. It is "" when it got through the shard.
	Limit string `json:"limit,omitempty"`
}

// The limits.
const (
	limitDepth  = "it was not asked to look further"
	limitMemory = "other messages fill the reader's window, and nobody takes them"
	limitSilent = "the shard's reader does not answer: it may be a sidecar of the first release, or a consumer with no sidecar"
	limitShared = "it is the broker's own queue, where reading a message counts as a delivery"
	limitOlder  = "sidecars of the first release would take what it has read for redelivered"
	limitGroup  = "nobody reads for this group now, and the command cannot in its place"
	limitGated  = "older shards must be drained first, or the order of parking would be wrong"
	limitLeader = "the shard has no leader"
	limitStuck  = "messages that were picked are not parked yet: their borrower does not answer, or older ones of their key are out of reach"
)

// progress follows an inquiry in one shard. It decides by what it is told, and asks nobody.
type progress struct {
	Reach
	name string
	// source has the shard at index.
	source backend.Shards
	index  int
	// barred says why the command must not read the shard itself, or is "".
	barred string

	// first is what the broker said before the inquiry, and latest what it said last.
	first, latest backend.Backlog
	// began is when the inquiry did, and movedAt when the mark last rose.
	began, movedAt time.Time
	mark           int
	// quietSince is when the shard began to look empty, or zero.
	quietSince time.Time
	// countsFrom is zero, unless arrivals are not set against the first count yet.
	countsFrom time.Time

	visiting, done bool
}

func (p *progress) counted(backlog backend.Backlog, now time.Time) {
	p.latest = backlog
	if !p.began.IsZero() {
		return
	}
	p.first, p.Unseen, p.began, p.movedAt = backlog, backlog.Messages, now, now
	if backlog.Messages == 0 {
		// A closed gate keeps nothing from the command.
		p.Limit = ""
	}
}

// heard sums up the answers about one shard.
type heard struct {
	consume.ShardAnswer
	// reads says that the broker delivers to some member, and owns that one expects it to.
	reads, owns bool
	// inLine says that a sidecar has a reader on the shard, which the command must not keep waiting.
	inLine bool
}

func (h *heard) add(shard consume.ShardAnswer, own bool) {
	h.Held, h.Picked, h.Arrived, h.Next = h.Held+shard.Held, h.Picked+shard.Picked, h.Arrived+shard.Arrived, max(h.Next, shard.Next)
	h.Delayed += shard.Delayed
	subscribed := shard.Role.Holds() || shard.Role == status.RoleStandby
	h.reads, h.owns, h.inLine = h.reads || shard.Role.Reads(), h.owns || shard.Role.Holds() || own && subscribed, h.inLine || subscribed && !own
}

// unread is how many messages are yet to be looked at, and backlog how many of those were there before the inquiry.
func (p *progress) unread(h *heard) (unread, backlog int64) {
	if !p.source.Streamed() {
		return p.latest.Messages + int64(h.Delayed), max(0, p.first.Messages-int64(h.Arrived)) + int64(h.Delayed)
	}
	// A stream's count is from the saved position, and so includes what a reader holds.
	unread = max(0, p.latest.Messages-int64(h.Held))
	if h.Next == 0 {
		return unread, unread
	}
	return min(unread, max(0, int64(p.latest.End)-int64(h.Next))), max(0, int64(p.first.End)-int64(h.Next))
}

// review decides whether the inquiry is done with the shard, and whether the command reads it meanwhile.
func (p *progress) review(inquiry *layout.Inquiry, h *heard, patience time.Duration, now time.Time) {
	if !p.countsFrom.IsZero() && now.After(p.countsFrom) {
		p.first.Messages, p.countsFrom = p.first.Messages+int64(h.Arrived), time.Time{}
	}
	unread, backlog := p.unread(h)
	if !p.countsFrom.IsZero() {
		backlog = max(backlog, 1)
	}
	p.Seen, p.Unseen = h.Held-h.Delayed, unread
	mark := p.Seen
	if inquiry.Parks {
		mark = h.Arrived - h.Picked
	}
	if mark > p.mark {
		p.mark, p.movedAt = mark, now
	}
	if unread > 0 {
		p.quietSince = time.Time{}
	} else if p.quietSince.IsZero() {
		p.quietSince = now
	}

	switch {
	case !h.reads:
		p.reviewUnread(inquiry, h, patience, now)
	case p.source.Quorum && p.first.Messages == 0 && p.first.Readers == 0:
		p.awaitLeader(patience, now)
	default:
		p.reviewReader(inquiry, h, backlog, patience, now)
	}
	p.visiting = p.visiting && !h.inLine
}

func (p *progress) isQuiet(span time.Duration, now time.Time) bool {
	return !p.quietSince.IsZero() && now.Sub(p.quietSince) >= span
}

func (p *progress) end(limit string) { p.done, p.Limit = true, limit }

// awaitLeader distrusts a count that misses a known reader, since a quorum queue with no leader counts nothing at all.
func (p *progress) awaitLeader(patience time.Duration, now time.Time) {
	if p.latest.Readers > 0 {
		p.startOver(patience, now)
	} else if now.Sub(p.movedAt) >= patience {
		p.end(limitLeader)
	}
}

func (p *progress) reviewReader(inquiry *layout.Inquiry, h *heard, backlog int64, patience time.Duration, now time.Time) {
	lull, still := patience/lullsInPatience, now.Sub(p.movedAt)
	through := inquiry.Depth == 0 || backlog == 0 || p.isQuiet(lull, now)
	switch {
	case inquiry.Parks && h.Picked > 0:
		if still >= patience {
			p.end(limitStuck)
		}
	case through:
		if backlog == 0 {
			p.Unseen = 0
		}
		p.end("")
	case p.Seen >= inquiry.Depth && p.Unseen > 0:
		p.end(limitDepth)
	case still >= patience, still >= lull && !inquiry.Parks:
		p.end(limitMemory)
	}
}

// reviewUnread is for a shard of which no member has said that it is delivered to.
func (p *progress) reviewUnread(inquiry *layout.Inquiry, h *heard, patience time.Duration, now time.Time) {
	// A queue counts its readers. A stream does not, so there the sidecars get time to speak up.
	// They also do when nothing is to be read, since their answers are then all that is wanted.
	waited := now.Sub(p.began) >= headStart
	if inquiry.Only != nil && p.source.Streamed() {
		// Somebody had that message a moment ago, and may only be slow to answer.
		waited = now.Sub(p.began) >= patience
	}
	nobody := !h.inLine && !p.visiting && p.latest.Readers == 0 && (waited || !p.source.Streamed() && inquiry.Depth > 0)
	staysEmpty := p.first.Messages == 0 && p.isQuiet(headStart, now) || p.isQuiet(patience/lullsInPatience, now)
	switch {
	case nobody && (p.latest.Messages == 0 || inquiry.Depth == 0):
		p.end("")
	case nobody && p.barred != "":
		p.end(p.barred)
	case nobody:
		p.visiting, p.movedAt = true, now
	case h.owns && h.Held == 0 && (staysEmpty || inquiry.Depth == 0 && waited):
		// Only a delivery tells a reader that it is the active one, and an empty queue makes none.
		p.end("")
	case p.source.Shared && !h.inLine && waited:
		p.end(limitShared)
	case now.Sub(p.movedAt) >= patience:
		p.end(limitSilent)
	}
}

// startOver takes what a queue holds now for its backlog. The answers at hand are older than
// that count, so the arrivals that it is set against are counted from a later one.
func (p *progress) startOver(patience time.Duration, now time.Time) {
	p.first, p.quietSince, p.movedAt, p.done, p.countsFrom = p.latest, time.Time{}, now, false, now.Add(patience/lullsInPatience)
}
