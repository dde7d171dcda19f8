package reconcile

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Shape is a generation that has no name yet. It is stored while a queue awaits its take-over.
type Shape struct {
	Generation routing.Generation `json:"generation"`
	// StreamName is the user's choice for a super stream.
	StreamName string `json:"stream_name,omitempty"`
}

const shapeNote = "shape"

// Notes returns the notes that go with the proposal of a Reshape.
func (r Reshape) Notes(p *layout.Proposal) (notes []layout.Note) {
	g := &p.Spec.Generation
	for _, fact := range r.Facts {
		notes = append(notes, fact.Of(g.ID))
	}
	if r.Later != nil && g.Has(routing.MarkAwaiting) {
		// Nothing in a shape can fail to encode.
		encoded, _ := json.Marshal(r.Later)
		notes = append(notes, layout.Note{Key: layout.NoteKey(g.ID, shapeNote), Value: encoded})
	}
	return notes
}

// awaitTakeOver leaves the queue an ordinary one, and remembers the shards that it is to get.
func awaitTakeOver(p layout.Proposal, later Shape) Reshape {
	realQueue := layout.External("", routing.Plain, later.Generation.Key, []string{p.Queue})
	return Reshape{Proposal: p, Shape: Shape{Generation: realQueue}, Mark: routing.MarkAwaiting, Later: &later}
}

// Found is what the broker has of a name at its first use.
type Found struct {
	// Queue is the real queue's name, or "" for an exchange that has none.
	Queue     string
	Consumers int
	// PluginShards are the sharding plugin's queues, when the name is its exchange.
	PluginShards []string
	// Orphans are shards that hold messages, and whose layout was lost.
	Orphans *routing.Generation
	// Hashed says that the app asked for the sharding plugin's type of exchange.
	Hashed bool
}

// First makes a name's first layout. That is a change too, away from wherever the
// name's messages are now, which is how a backlog comes first. The id must be random.
func First(name string, policy *routing.Policy, spec layout.Spec, found Found, id string) Reshape {
	first := Reshape{Proposal: layout.Proposal{Queue: name, Spec: spec}, Mark: routing.MarkBare, Shape: Shape{
		StreamName: policy.StreamName, Generation: routing.Generation{
			Backend: BackendFor(policy, &spec), Shards: policy.Shards, Weights: policy.Weights, Key: policy.Key,
			Prefetch: policy.Prefetch, Stream: StreamSettings(policy.Stream, spec.Arguments),
		},
	}}
	p := &first.Proposal
	if found.PluginShards == nil {
		p.Spec.Inlets, p.Before = []string{cmp.Or(found.Queue, routing.Stem(name)+id+"-inlet")}, found.Orphans
	}
	switch {
	case found.PluginShards != nil:
		first.Shape, first.Mark = Shape{Generation: layout.External("", routing.Plugin, policy.Key, found.PluginShards)}, ""
	case found.Consumers > 0 && spec.QueueType() != routing.StreamQueue:
		// Only the consumers of a stream take nothing from each other.
		first = awaitTakeOver(*p, first.Shape)
	case p.Before == nil:
		p.Before = new(layout.External(id+".before", routing.Plain, policy.Key, p.Spec.Inlets))
	}
	switch {
	case spec.Kind != routing.KindExchange, layout.Hashes(spec.ExchangeType):
	case found.Hashed:
		first.Facts = []layout.Fact{layout.HashedExchange}
	case slices.Contains(first.Proposal.Spec.Inlets, name):
		// The queue was there before us, with the bindings that its app wanted.
		first.Facts = []layout.Fact{layout.BoundByApp}
	}
	return first
}

// BackendFor follows the type of the app's queue, unless the policy names a backend.
func BackendFor(policy *routing.Policy, spec *layout.Spec) routing.Backend {
	declared := spec.QueueType().Backend()
	if declared.Traits().Positions && len(policy.Weights) > 0 {
		declared = routing.Classic
	}
	return cmp.Or(policy.Backend, declared)
}

// StreamSettings fills in what a policy leaves open from the arguments of an
// app's own stream, so that sharding it does not shorten its retention.
func StreamSettings(s routing.StreamSettings, arguments wire.Table) routing.StreamSettings {
	if arguments.Text("x-queue-type") != string(routing.StreamQueue) {
		return s
	}
	number := func(name string) int64 {
		n, _ := arguments.Integer(name)
		return max(0, n)
	}
	// The broker has refused the declare of an age that cannot be read.
	age, _ := routing.ParseAge(arguments.Text("x-max-age"))
	s.MaxAge = cmp.Or(s.MaxAge, age)
	s.MaxBytes = cmp.Or(s.MaxBytes, number("x-max-length-bytes"))
	s.SegmentBytes = cmp.Or(s.SegmentBytes, number("x-stream-max-segment-size-bytes"))
	s.FilterBytes = cmp.Or(s.FilterBytes, int(number("x-stream-filter-size-bytes")))
	s.Replicas = cmp.Or(s.Replicas, int(number("x-initial-cluster-size")))
	s.LeaderLocator = cmp.Or(s.LeaderLocator, arguments.Text("x-queue-leader-locator"))
	return s
}

// Redeclared returns the change that an app's new declaration calls for, or nil when the
// shards can stay. The backend follows the app only as long as nobody has chosen one. The policy may be nil.
func Redeclared(l *layout.Layout, policy *routing.Policy, spec layout.Spec) *Reshape {
	wanted := l.Generation
	if policy != nil && l.Generation.ID == l.ID && !wanted.Traits().External {
		wanted.Backend = BackendFor(policy, &spec)
	}
	if wanted.Backend == l.Generation.Backend && !l.NeedsShardsFor(spec.Arguments) {
		return nil
	}
	return &Reshape{Proposal: layout.Proposal{Queue: l.Name, From: l.Generation.ID, Spec: spec}, Shape: Shape{Generation: wanted}, Mark: routing.MarkBare}
}
