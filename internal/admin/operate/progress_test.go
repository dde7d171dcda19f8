package operate

import (
	"math"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const patience = 15 * time.Second

// play reviews a shard ten times a second until it is done, and says how long that took.
func play(p *progress, inquiry layout.Inquiry, hear func(elapsed time.Duration) heard) time.Duration {
	start := time.Unix(1e9, 0)
	p.began, p.movedAt = start, start
	for elapsed := time.Duration(0); ; elapsed += countInterval {
		p.review(&inquiry, new(hear(elapsed)), patience, start.Add(elapsed))
		if p.done || elapsed > time.Hour {
			return elapsed
		}
	}
}

func waiting(messages int64, readers int) *progress {
	b := backend.Backlog{Messages: messages, Readers: readers}
	return &progress{first: b, latest: b}
}

func TestParkingEndsWithTheBacklogThatExistedThoughMoreComes(t *testing.T) {
	p := waiting(1000, 1)
	took := play(p, layout.Inquiry{Parks: true, Depth: math.MaxInt32}, func(elapsed time.Duration) heard {
		return heard{reads: true, inLine: true, ShardAnswer: consume.ShardAnswer{Held: 10, Arrived: 10 * int(elapsed/time.Second)}}
	})
	if took != 100*time.Second || p.Limit != "" {
		t.Errorf("after %s: %+v", took, p.Reach)
	}
}

func TestParkingOneMessageOfAStreamWaitsForASlowSidecar(t *testing.T) {
	p := waiting(5, 0)
	p.source.Backend = routing.Stream
	took := play(p, layout.Inquiry{Parks: true, Only: &layout.Identity{}}, func(elapsed time.Duration) heard {
		return heard{reads: elapsed >= 3*time.Second}
	})
	if took != 3*time.Second {
		t.Errorf("it ended after %s", took)
	}
}

func TestAShardThatIsNotGotThroughSaysWhy(t *testing.T) {
	parks, full := layout.Inquiry{Parks: true, Depth: 100}, consume.ShardAnswer{Held: 10}
	barred := waiting(5, 0)
	barred.barred = limitShared
	leaderless := waiting(0, 0)
	leaderless.source.Quorum = true
	for limit, c := range map[string]struct {
		*progress
		inquiry layout.Inquiry
		heard
	}{
		limitMemory: {waiting(5, 1), parks, heard{reads: true, ShardAnswer: full}},
		limitDepth:  {waiting(5, 1), layout.Inquiry{Depth: 10}, heard{reads: true, ShardAnswer: full}},
		limitStuck:  {waiting(0, 1), parks, heard{reads: true, ShardAnswer: consume.ShardAnswer{Held: 1, Picked: 1}}},
		limitSilent: {waiting(0, 1), layout.Inquiry{}, heard{}},
		limitShared: {barred, parks, heard{}},
		limitLeader: {leaderless, parks, heard{reads: true}},
	} {
		play(c.progress, c.inquiry, func(time.Duration) heard { return c.heard })
		if c.Limit != limit || c.visiting {
			t.Errorf("got %+v, want %q", c.progress, limit)
		}
	}
}

func TestTheCommandMakesWayForASidecar(t *testing.T) {
	p, visited := waiting(5, 0), false
	play(p, layout.Inquiry{Depth: 10}, func(elapsed time.Duration) heard {
		visited = visited || p.visiting
		return heard{inLine: elapsed > time.Second}
	})
	if !visited || p.visiting {
		t.Errorf("visited: %t, and still does: %t", visited, p.visiting)
	}
}

func TestASideQueueIsNotJudgedByAnAnswerOlderThanItsCount(t *testing.T) {
	p, start := waiting(100, 1), time.Unix(1e9, 0)
	p.startOver(patience, start)
	// Another 100 had arrived when the count was made, and the first answer does not show them.
	play(p, layout.Inquiry{Parks: true, Depth: math.MaxInt32}, func(elapsed time.Duration) heard {
		arrived := 0
		if elapsed > 0 {
			arrived = 100 + int(elapsed/time.Second)*10
		}
		return heard{reads: true, ShardAnswer: consume.ShardAnswer{Arrived: arrived, Held: arrived}}
	})
	if p.Seen < 200 || p.Limit != "" {
		t.Errorf("ended with %+v", p.Reach)
	}
}

func TestWhatAReaderStillHoldsBackIsNotTakenAsSeen(t *testing.T) {
	for _, inquiry := range []layout.Inquiry{{Depth: 2}, {Depth: math.MaxInt32, Parks: true}} {
		took := play(waiting(6, 1), inquiry, func(elapsed time.Duration) heard {
			h := heard{reads: true, ShardAnswer: consume.ShardAnswer{Held: 6, Arrived: 6}}
			if elapsed < time.Second {
				h.Delayed = 6
			}
			return h
		})
		if took != time.Second {
			t.Errorf("%+v ended after %s", inquiry, took)
		}
	}
}
