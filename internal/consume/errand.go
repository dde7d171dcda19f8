package consume

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// parkableAfter is how long an app must have had a message before an inquiry calls it stuck.
	parkableAfter = time.Second
	// maxBodyShown is how much of a body an answer has.
	maxBodyShown = 256
	errandPoll   = 20 * time.Millisecond
)

// Errand is this member's part in a command's inquiry.
type Errand struct {
	layout.Inquiry

	queue  *Queue
	hasKey func(*wire.Message) bool
	// placed has the key's shard in each generation where that is known.
	placed map[string]int
	// before is how many messages each shard had passed on or held at the start.
	before map[*consumerpool.Shard]int
	parked atomic.Int64
	// ending is under the Queue's lock. It is set once nothing more is to be parked.
	ending bool
}

// Answer is all that a member has to say to an inquiry so far. It travels as JSON.
type Answer struct {
	Member string `json:"member"`
	// Shards has those of which the member has had a reader, by name.
	Shards   map[string]ShardAnswer `json:"shards,omitempty"`
	Messages []Found                `json:"messages,omitempty"`
	// Loans describes the picked messages that the member's apps have borrowed.
	Loans []status.Message `json:"loans,omitempty"`
	// Parked counts the messages that are in the parking queue, and Parking those on their way there.
	Parked  int `json:"parked,omitempty"`
	Parking int `json:"parking,omitempty"`
	// OlderPeers says that sidecars of the first release consume in its pool.
	OlderPeers bool `json:"older_peers,omitempty"`
	// Last says that the member has ended its errand.
	Last bool `json:"last,omitempty"`
}

// ShardAnswer is what a member has of one shard.
type ShardAnswer struct {
	Role status.Role `json:"role"`
	// Held counts the messages that it has read and that are not settled, and Picked those of them that the inquiry picks.
	Held   int `json:"held,omitempty"`
	Picked int `json:"picked,omitempty"`
	// Delayed counts those of the held messages that have yet to reach the dispatcher, and so were not looked at.
	Delayed int `json:"delayed,omitempty"`
	// Arrived counts what it has taken from the broker since the errand began, less what it has handed back.
	Arrived int `json:"arrived,omitempty"`
	// Next is the first offset of a stream that it has not read.
	Next uint64 `json:"next,omitempty"`
}

// Found is a message that an inquiry has picked.
type Found struct {
	status.Message
	// Queue names its shard or side queue, and Place counts the picked messages that are ahead of it there.
	Queue string `json:"queue"`
	Place int    `json:"place"`
	// BehindSide says that it comes after what its key's side queue holds.
	BehindSide bool `json:"behind_side,omitempty"`

	Exchange   string `json:"exchange"`
	RoutingKey string `json:"routing_key"`
	Bytes      int    `json:"bytes"`
	// Body is only its start.
	Body []byte `json:"body"`
	// Fingerprint is given only when one message is asked for, since it takes the whole body.
	Fingerprint string `json:"fingerprint,omitempty"`
}

// Begin starts to do what an inquiry asks, until End.
func (q *Queue) Begin(inquiry *layout.Inquiry) *Errand {
	e := &Errand{Inquiry: *inquiry, queue: q, hasKey: layout.AnyOf(inquiry.Selector), before: map[*consumerpool.Shard]int{}}
	e.placed = q.Layout().Place(inquiry.Selector)
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, g := range q.groups {
		g.eachShard(func(s *source, shard *consumerpool.Shard) { e.before[shard] = s.taken(shard) })
	}
	q.errands = append(q.errands, e)
	q.applyAllRules()
	return e
}

// End lets the messages that are on their way reach the parking queue while ctx lasts, and returns the last answer.
func (e *Errand) End(ctx context.Context) Answer {
	e.change(func() { e.ending = true })
	last := e.Answer()
	for last.Parking > 0 && wait.Sleep(ctx, errandPoll) {
		last = e.Answer()
	}
	e.change(func() {
		e.queue.errands = slices.DeleteFunc(e.queue.errands, func(other *Errand) bool { return other == e })
	})
	last.Last = true
	return last
}

func (e *Errand) change(edit func()) {
	e.queue.mu.Lock()
	defer e.queue.mu.Unlock()
	edit()
	e.queue.applyAllRules()
}

func (e *Errand) concerns(spec groupSpec) bool {
	return spec.visits || spec.role == forGroup && (spec.name == e.Group || !e.queue.Layout().HasStream())
}

func (e *Errand) picks(m *consumerpool.Message) bool {
	if only := e.Only; only != nil {
		return m.ID == only.ID && shardName(m.Shard()) == only.Shard && origin.Fingerprint("", &m.Message) == only.Fingerprint
	}
	return e.hasKey(&m.Message) && (e.MessageID == "" || string(m.Parsed()[wire.MessageID]) == e.MessageID)
}

// Answer describes this member as it is now.
func (e *Errand) Answer() Answer {
	v := e.queue.VHost
	answer := Answer{Member: v.ID, Shards: map[string]ShardAnswer{}, OlderPeers: v.Peers.HasOlderPeers()}
	for _, r := range e.queue.Readers() {
		if e.concerns(r.spec) {
			r.Do(func(*consumerpool.Group) {
				e.addShards(r, &answer)
				e.addMessages(r, &answer, time.Now())
			})
		}
	}
	// This comes last, so that a message which is parked meanwhile is not missed in both counts.
	answer.Parked = int(e.parked.Load())
	return answer
}

// The functions below need the Readers' lock.

func (s *source) held(shard *consumerpool.Shard) int {
	holdings := shard.Holdings()
	return holdings.Buffered + holdings.Unacked + s.delayed(shard)
}

// taken counts what the member has had of a shard, and has not handed back.
func (s *source) taken(shard *consumerpool.Shard) int {
	return int(shard.Settled+shard.Copied) + s.held(shard)
}

func (e *Errand) addShards(r *Readers, answer *Answer) {
	for _, set := range r.pool.Sets() {
		s := sourceOf(set)
		for i, shard := range set.Shards {
			arrived := s.taken(shard) - e.before[shard]
			if shard.HasReader() || arrived != 0 {
				answer.Shards[shardName(shard)] = ShardAnswer{
					Role: shard.Holdings().Role, Held: s.held(shard), Delayed: s.delayed(shard), Arrived: arrived, Next: s.state[i].next,
				}
			}
		}
	}
	for _, m := range r.burials {
		if m.Fate == consumerpool.FateParked && e.Parks && e.picks(m) {
			answer.Parking++
		}
	}
}

func (e *Errand) addMessages(r *Readers, answer *Answer, now time.Time) {
	if e.Limit == 0 && !e.Parks {
		return
	}
	var picked []*consumerpool.Message
	places := map[*consumerpool.Message]int{}
	for m := range r.pool.Unsettled() {
		standing := m.Standing()
		switch {
		case e.Stuck && !isStuck(standing, parkableAfter, now), !e.picks(m):
		case !standing.Borrowed:
			shard := answer.Shards[shardName(m.Shard())]
			if e.Stuck || shard.Picked < e.Limit {
				picked, places[m] = append(picked, m), shard.Picked
			}
			shard.Picked++
			answer.Shards[shardName(m.Shard())] = shard
		case standing.Unacked && len(answer.Loans) < max(e.Limit, status.MaxStuck):
			loan := r.describeMessage(m, now)
			loan.Key, loan.MessageID = "", ""
			answer.Loans = append(answer.Loans, loan)
		}
	}
	if e.Stuck {
		slices.SortStableFunc(picked, byFirstDelivery)
	} else {
		// Each shard gets its turn.
		slices.SortStableFunc(picked, func(a, b *consumerpool.Message) int { return cmp.Compare(places[a], places[b]) })
	}
	for _, m := range picked[:min(len(picked), e.Limit)] {
		found := Found{
			Message: r.describeMessage(m, now), Queue: shardName(m.Shard()), Place: places[m], BehindSide: m.Standing().BehindSide,
			Exchange: m.Exchange, RoutingKey: m.RoutingKey,
			Bytes: len(m.Body), Body: slices.Clone(m.Body[:min(len(m.Body), maxBodyShown)]),
		}
		found.Key = strings.Clone(found.Key[:min(len(found.Key), layout.MaxKeyBytes)])
		if e.Limit == 1 {
			found.Fingerprint = origin.Fingerprint("", &m.Message)
		}
		answer.Messages = append(answer.Messages, found)
	}
}

// depthForErrands is how many messages the shard's reader should hold, so that errands see them.
func (r *Readers) depthForErrands(shard *consumerpool.Shard) (depth int) {
	s := sourceOf(shard.Set)
	// All that waits would be copied to a front queue, or kept from the queue's other consumers.
	if s.shards.Fronts != nil || s.shards.Shared {
		return 0
	}
	for _, e := range r.errands {
		if e.mayFindIn(shard) {
			depth = max(depth, min(e.Depth, 2*s.held(shard)))
		}
	}
	return depth
}

func (e *Errand) mayFindIn(shard *consumerpool.Shard) bool {
	if side := e.queue.Side(shard.Set.Source.ID); side != nil {
		return e.MayBeIn(side)
	}
	only, placed := e.placed[shard.Set.Source.ID]
	return !placed || only == shard.Index
}

// countParked takes a message whose burial has ended.
func (r *Readers) countParked(m *consumerpool.Message, failure error) {
	for _, e := range r.errands {
		if failure == nil && m.Fate == consumerpool.FateParked && e.Parks && e.picks(m) {
			e.parked.Add(1)
		}
	}
}
