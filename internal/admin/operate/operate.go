// Package operate looks at, parks and pauses a queue's messages for an operator. It reaches the
// sidecars through the broker alone, and reads the shards itself that none of them does.
package operate

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	stepInterval  = 20 * time.Millisecond
	countInterval = 100 * time.Millisecond
	// inletPatience is how long messages that are on their way to the shards are waited for.
	inletPatience = 2 * time.Second
	// noteTimeout ends a command that an alarm holds up.
	noteTimeout = 10 * time.Second
)

// Queue is a sharded queue as a command has it. It is not safe for concurrent use.
type Queue struct {
	*control.Queue
	// Group matters only on a stream.
	Group string
	// Patience is how long to wait for a shard in which nothing moves.
	Patience time.Duration

	// visitor is nil for a command that reads no shard itself. With private it saves no group's
	// position, and with parks the command is there to change the queue.
	visitor        *consume.Visitor
	private, parks bool
	visiting       map[string]bool
}

// Coverage says how far a command got.
type Coverage struct {
	Shards []Reach `json:"shards"`
	// Inlet counts the messages that have yet to reach a shard, which no command sees.
	Inlet int64 `json:"inlet"`
	// Members are the sidecars that answered.
	Members []string `json:"members"`
}

// Limited lists the shards that it did not get through.
func (c *Coverage) Limited() []Reach {
	return slices.DeleteFunc(slices.Clone(c.Shards), func(r Reach) bool { return r.Limit == "" })
}

// run is one inquiry, from its note to its last answers.
type run struct {
	*Queue
	inquiry *layout.Inquiry
	// older says that a sidecar of the first release runs.
	older  bool
	shards []*progress
	// parked is the count at the last review, and recounted says that the side queues were counted after all shards were done.
	parked    int
	recounted bool
	errand    *consume.Errand

	mu      sync.Mutex
	answers map[string]consume.Answer
}

// outcome is what an inquiry comes to.
type outcome struct {
	Coverage
	// answers has each member's latest, and the command's own.
	answers []consume.Answer
	// older says that a sidecar of the first release runs.
	older bool
}

// Close hands back in order what the command has read. It must follow Peek and Park, also after an interrupt.
func (q *Queue) Close() {
	if q.visitor == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), sharded.CallTimeout)
	defer cancel()
	for more := true; more; more = q.visitor.IsReading() && wait.Sleep(ctx, stepInterval) {
		q.visitor.Visit(nil, time.Now())
	}
}

func (q *Queue) append(ctx context.Context, record layout.Record) error {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	return q.VHost.Log.Append(ctx, record)
}

// register gives the command a name under which it can be answered.
func (q *Queue) register(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	return q.VHost.Log.Register(ctx)
}

// inquire asks all sidecars, and returns when every shard that matters is accounted for.
func (q *Queue) inquire(ctx context.Context, inquiry *layout.Inquiry) (found outcome, err error) {
	inquiry.Token, inquiry.Queue, inquiry.Group = rand.Text(), q.Name, q.Group
	found.older, err = q.VHost.HasOlderSidecars(ctx)
	if err == nil {
		err = q.register(ctx)
	}
	if err == nil && inquiry.Depth > 0 {
		found.Inlet, err = q.awaitInlet(ctx)
	}
	if err != nil {
		return found, err
	}
	r := &run{Queue: q, inquiry: inquiry, older: found.older, answers: map[string]consume.Answer{}}
	r.plan()
	if err := r.count(ctx); err != nil {
		return found, err
	}
	defer q.VHost.Notices.Listen(inquiry.Token, r.receive)()
	note := inquiry.Record(q.VHost.Log.Writer())
	r.errand = q.Consumers.Begin(inquiry)
	err = q.append(ctx, note)
	if err == nil {
		err = r.follow(ctx)
	}
	found.answers = r.latest(r.errand.Answer())

	// The sidecars must stop parking also after an interrupt.
	ending, cancel := context.WithTimeout(context.WithoutCancel(ctx), sharded.CallTimeout)
	defer cancel()
	withdrawn := q.append(ending, layout.Note{Key: note.Key})
	own := r.errand.End(ending)
	if inquiry.Parks {
		withdrawn = cmp.Or(withdrawn, r.awaitLastAnswers(ending))
		found.answers = r.latest(own)
	}
	found.Shards, found.Members = []Reach{}, []string{}
	for _, p := range r.shards {
		found.Shards = append(found.Shards, p.Reach)
	}
	for _, answer := range found.answers[1:] {
		found.Members, found.older = append(found.Members, answer.Member), found.older || answer.OlderPeers
	}
	return found, cmp.Or(err, withdrawn)
}

// awaitInlet returns how many messages stay there.
func (q *Queue) awaitInlet(ctx context.Context) (int64, error) {
	inlet := q.Layout().Inlet()
	if inlet == nil {
		return 0, nil
	}
	for began := time.Now(); ; {
		backlogs, err := q.Backlogs(ctx, inlet.Shards(), "")
		var messages int64
		forwarded := false
		for _, b := range backlogs {
			messages, forwarded = messages+b.Messages, forwarded || b.Readers > 0
		}
		if err != nil || messages == 0 || !forwarded || time.Since(began) >= inletPatience {
			return messages, err
		}
		wait.Sleep(ctx, countInterval)
	}
}

// plan lists the shards that can hold what the inquiry picks, an old generation's first.
func (r *run) plan() {
	l := r.Layout()
	placed, gates := l.Place(r.inquiry.Selector), l.Gates(r.Group)
	for _, g := range l.Generations() {
		s := l.ShardsOf(g)
		for i := range s.Names {
			if only, isPlaced := placed[g.ID]; isPlaced && i != only {
				continue
			}
			p := r.include(s, i, Reach{Generation: g.ID, Shard: i})
			if p != nil && r.inquiry.Parks && r.inquiry.Only == nil && g == &l.Generation && !gates[i] {
				p.end(limitGated)
			}
		}
	}
}

// planSides adds the side queues, of which more may be made while the inquiry runs.
func (r *run) planSides() {
	for _, side := range r.Sides() {
		known := slices.ContainsFunc(r.shards, func(p *progress) bool { return p.Generation == side.ID() })
		if !known && side.InUse() && side.IsFor(r.Group) && r.inquiry.MayBeIn(&side) {
			r.include(side.Shards(), 0, Reach{Generation: side.ID(), Shard: side.Shard, SetAside: true})
		}
	}
}

// include returns nil for a shard that does not have the one message that is asked for.
func (r *run) include(s backend.Shards, index int, reach Reach) *progress {
	name := s.Names[index]
	if only := r.inquiry.Only; only != nil && name != only.Shard {
		return nil
	}
	p := &progress{Reach: reach, name: name, source: s, index: index, barred: r.whyNotRead(&s, r.older), visiting: r.visiting[name]}
	r.shards = append(r.shards, p)
	return p
}

// whyNotRead returns "" for shards that the command can read and hand back with no trace.
func (q *Queue) whyNotRead(s *backend.Shards, older bool) string {
	l := q.Layout()
	_, known := l.Groups[q.Group]
	switch {
	case s.Shared, s.External && s.Quorum && !q.parks:
		return limitShared
	case older && !s.Streamed():
		return limitOlder
	case s.Streamed() && (strings.Contains(q.Group, "~") || !known && !q.private && !q.parks):
		// The name of a group with a filter does not tell the filter, and a look must not choose where a new group starts.
		return limitGroup
	}
	return ""
}

// openVisitor readies the command's own readers. They open only for the shards that it visits.
func (q *Queue) openVisitor(parks bool) {
	l := q.Layout()
	q.parks, q.private = parks, !parks && len(l.Groups) == 0 && l.Generation.Traits().Positions && l.Old == nil
	q.visitor = new(q.Consumers.NewVisitor(q.Group, q.private))
}

func (r *run) receive(encoded string) {
	var answer consume.Answer
	if json.Unmarshal([]byte(encoded), &answer) == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.answers[answer.Member] = answer
	}
}

// latest lists the sidecars' answers by their names, after the command's own.
func (r *run) latest(own consume.Answer) []consume.Answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	answers := []consume.Answer{own}
	for _, member := range slices.Sorted(maps.Keys(r.answers)) {
		answers = append(answers, r.answers[member])
	}
	return answers
}

// count asks the broker about the side queues, and the shards that are not done.
func (r *run) count(ctx context.Context) error {
	r.planSides()
	l, open := r.Layout(), map[string][]*progress{}
	for _, p := range r.shards {
		side := r.Side(p.Generation)
		live := side != nil && side.InUse() || l.IsLive(p.Generation)
		switch {
		case !live:
			// It has been read to its end, and retired.
			p.latest, p.Unseen = backend.Backlog{}, 0
			p.end("")
		case !p.done || p.began.IsZero() || p.SetAside:
			open[p.Generation] = append(open[p.Generation], p)
		}
	}
	for _, shards := range open {
		s := shards[0].source
		var which []int
		for _, p := range shards {
			which = append(which, p.index)
		}
		backlogs, err := r.VHost.Backend(s.Backend).Count(ctx, s, l.Position(&s, r.Group), which)
		if err != nil {
			return fmt.Errorf("counting the shards' messages: %w", err)
		}
		for i, p := range shards {
			p.counted(backlogs[i], time.Now())
		}
	}
	return nil
}

func (r *run) follow(ctx context.Context) error {
	for countedAt := time.Now(); ; {
		if time.Since(countedAt) >= countInterval {
			if err := r.count(ctx); err != nil {
				return err
			}
			r.review()
			countedAt = time.Now()
		}
		if r.visitor != nil {
			r.visitor.Visit(r.visiting, time.Now())
		}
		switch {
		case r.recounted && !slices.ContainsFunc(r.shards, func(p *progress) bool { return !p.done }):
			return nil
		case r.Ctx.Err() != nil:
			return layout.ErrNoQueue
		case !wait.Sleep(ctx, stepInterval):
			return ctx.Err()
		}
	}
}

// review follows a count.
func (r *run) review() {
	answers, now := r.latest(r.errand.Answer()), time.Now()
	parked := (&outcome{answers: answers}).parked()
	// Until a shard is done, its key's messages go on arriving in a side queue.
	recount := !r.recounted && !slices.ContainsFunc(r.shards, func(p *progress) bool { return !p.done && !p.SetAside })
	r.visiting = map[string]bool{}
	for _, p := range r.shards {
		var h heard
		for i := range answers {
			h.add(answers[i].Shards[p.name], i == 0)
		}
		if parked > r.parked {
			// What waits in one place may be waiting for its turn behind another.
			p.movedAt = now
		}
		if p.SetAside && r.inquiry.Parks && r.inquiry.Only == nil && (recount || p.done && !r.recounted) {
			p.startOver(r.Patience, now)
		}
		if !p.done {
			p.review(r.inquiry, &h, r.Patience, now)
		}
		// A shard that is done stays open, since its messages are in the command's own answer.
		r.visiting[p.name] = p.visiting
	}
	r.parked, r.recounted = parked, r.recounted || recount
}

// awaitLastAnswers returns when no sidecar parks any more, so that what is replayed next is not parked again.
func (r *run) awaitLastAnswers(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.Patience)
	defer cancel()
	for {
		answers := r.latest(consume.Answer{Last: true})
		at := slices.IndexFunc(answers, func(a consume.Answer) bool { return !a.Last && len(a.Shards) > 0 })
		if at < 0 {
			return nil
		}
		if !wait.Sleep(ctx, stepInterval) {
			return fmt.Errorf("the sidecar %s has not said that it has stopped parking", answers[at].Member)
		}
	}
}
