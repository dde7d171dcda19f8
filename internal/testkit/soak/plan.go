package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// Kind is a kind of fault.
type Kind string

// The kinds.
const (
	KillSidecar   Kind = "kill-sidecar"
	StopSidecar   Kind = "stop-sidecar"
	FreezeSidecar Kind = "freeze-sidecar"
	CutLink       Kind = "cut-link"
	SilenceLink   Kind = "silence-link"
	SplitGossip   Kind = "split-gossip"
	KillNode      Kind = "kill-node"
	RestartNode   Kind = "restart-node"
	FreezeNode    Kind = "freeze-node"
	MemoryAlarm   Kind = "memory-alarm"
	DiskAlarm     Kind = "disk-alarm"
	Reshard       Kind = "reshard"
	Migrate       Kind = "migrate"
	StickKey      Kind = "stick-key"
	ChangePolicy  Kind = "change-policy"
)

// The faults of a round come from different lanes, so that one node at most is
// down and a majority stays. A kind that is named twice is twice as likely.
var (
	sidecarLane = []Kind{KillSidecar, KillSidecar, StopSidecar, FreezeSidecar, FreezeSidecar, CutLink, CutLink, SilenceLink, SilenceLink}
	nodeLane    = []Kind{KillNode, KillNode, FreezeNode, FreezeNode, FreezeNode, MemoryAlarm, MemoryAlarm, DiskAlarm, DiskAlarm, RestartNode}
	gossipLane  = []Kind{SplitGossip}
	layoutLane  = []Kind{Reshard, Migrate}
)

// Kinds lists every kind.
func Kinds() []Kind {
	return slices.Compact(slices.Concat(sidecarLane, gossipLane, nodeLane, layoutLane, []Kind{StickKey, ChangePolicy}))
}

const (
	// spread is the time within which a fault begins: after the start of its round, or after the last fault of its sidecar.
	spread = 1500 * time.Millisecond
	// A long fault outlasts the heartbeats and gossip's patience. A short one does not.
	shortFault = 2 * time.Second
	longFault  = 6500 * time.Millisecond
	longShare  = 0.15
	// maxHits is how often a round may hit one sidecar, so that faults also meet it while it recovers.
	maxHits = 5

	minShards = 2
	maxShards = 6
)

// Fault is one thing that goes wrong, and heals.
type Fault struct {
	Kind Kind
	// Target numbers a sidecar, node or queue. A split parts the sidecars up to it from the rest.
	Target     int
	Delay, For time.Duration
	// Choice picks a change's shards or backend.
	Choice int
}

func (f Fault) String() string { return fmt.Sprintf("%s %d for %s", f.Kind, f.Target+1, f.For) }

// Round is faults that overlap. Coverage is checked when all have healed.
type Round []Fault

// sequences divides a round into what runs side by side. One sidecar's faults follow each other.
func (r Round) sequences() [][]Fault {
	sequences := make([][]Fault, sidecars)
	for _, f := range r {
		if slices.Contains(sidecarLane, f.Kind) {
			sequences[f.Target] = append(sequences[f.Target], f)
		} else {
			sequences = append(sequences, []Fault{f})
		}
	}
	return sequences
}

// RollingRestart restarts each node in turn.
func RollingRestart() []Round {
	var rounds []Round
	for node := range nodes {
		rounds = append(rounds, Round{{Kind: RestartNode, Target: node}})
	}
	return rounds
}

// Plan returns rounds with at least that many faults of the given kinds. The
// same arguments give the same plan.
func Plan(seed uint64, faults int, kinds []Kind) []Round {
	p := planner{Rand: rand.New(rand.NewPCG(seed, 0)), decks: map[Kind][]Kind{}}
	var rounds []Round
	for planned := 0; planned < faults; {
		round := slices.DeleteFunc(p.round(), func(f Fault) bool { return !slices.Contains(kinds, f.Kind) })
		if len(round) > 0 {
			rounds, planned = append(rounds, round), planned+len(round)
		}
	}
	return rounds
}

type planner struct {
	*rand.Rand
	// decks holds what each lane has yet to deal, so that a short plan has every kind.
	decks map[Kind][]Kind
	// rolling counts the nodes that a rolling restart has yet to reach.
	rolling int
}

func (p *planner) round() Round {
	var round Round
	for _, sidecar := range p.Perm(sidecars)[:1+p.IntN(sidecars-1)] {
		for range 1 + p.IntN(maxHits) {
			round = append(round, p.fault(p.deal(sidecarLane), sidecar))
		}
	}
	if p.rolling > 0 || p.Float64() < 0.4 {
		round = append(round, p.nodeFault())
	}
	if p.Float64() < 0.25 {
		round = append(round, p.fault(p.deal(gossipLane), p.IntN(sidecars-1)))
	}
	if p.Float64() < 0.25 {
		round = append(round, p.fault(ChangePolicy, 0))
	}
	sticks := p.Float64() < 0.25
	if sticks {
		round = append(round, p.fault(StickKey, p.IntN(sidecars)))
	}
	if p.Float64() < 0.5 {
		round = append(round, p.layoutChange(sticks))
	}
	return round
}

// layoutChange leaves the hot queue its one shard. It spares a queue with a stuck key, whose new shards would wait for that key.
func (p *planner) layoutChange(sticks bool) Fault {
	change, names := p.fault(p.deal(layoutLane), 0), migrants
	if change.Kind == Reshard {
		names = queueNames
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name == hot && change.Kind == Reshard || name == stuck && sticks })
	change.Target, change.For = slices.Index(queueNames, names[p.IntN(len(names))]), 0
	return change
}

func (p *planner) nodeFault() Fault {
	if p.rolling == 0 {
		if kind := p.deal(nodeLane); kind != RestartNode {
			return p.fault(kind, p.IntN(nodes))
		}
		p.rolling = nodes
	}
	p.rolling--
	return p.fault(RestartNode, p.rolling)
}

func (p *planner) deal(lane []Kind) Kind {
	deck := p.decks[lane[0]]
	if len(deck) == 0 {
		deck = slices.Clone(lane)
		p.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
	}
	p.decks[lane[0]] = deck[1:]
	return deck[0]
}

func (p *planner) fault(kind Kind, target int) Fault {
	f := Fault{Kind: kind, Target: target, Delay: p.upTo(spread), For: p.upTo(shortFault), Choice: p.Int()}
	switch long := p.Float64() < longShare; kind {
	case SplitGossip, StickKey:
		f.For = longFault
	case FreezeSidecar, SilenceLink, FreezeNode, MemoryAlarm, DiskAlarm:
		if long {
			f.For = longFault
		}
	}
	return f
}

func (p *planner) upTo(limit time.Duration) time.Duration {
	return time.Duration(p.Int64N(int64(limit))).Round(10 * time.Millisecond)
}
