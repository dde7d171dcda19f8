package migration

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

const pluginQueue = "sharding: orders - rabbit@a - 0"

func layoutOn(backend routing.Backend, edits ...func(*layout.Layout)) *layout.Layout {
	l := &layout.Layout{Name: "orders", ID: "old", Spec: layout.Spec{
		Kind: routing.KindQueue, Inlets: []string{"orders"},
		Generation: routing.Generation{ID: "old", Backend: backend, Shards: 2, Key: routing.ByRoutingKey(), Prefetch: 1000, Base: routing.Stem("orders") + "old"},
	}}
	for _, edit := range edits {
		edit(l)
	}
	return l
}

func adopted(l *layout.Layout) {
	l.Kind, l.Inlets, l.Generation.Shards, l.Generation.Queues = routing.KindExchange, nil, 1, []string{pluginQueue}
}
func leftPlugin(l *layout.Layout) { l.Kind, l.Inlets = routing.KindExchange, []string{pluginQueue} }
func weighted(l *layout.Layout)   { l.Generation.Weights = []int{2, 1} }
func changing(l *layout.Layout)   { l.Old = &layout.Old{Generation: layoutOn(routing.Quorum).Generation} }

func planText(l *layout.Layout, r Request) (*Plan, string) {
	shape, err := r.shape(l, nil)
	if err != nil {
		return nil, err.Error()
	}
	f := facts{spec: l.Spec, same: r.has(&l.Generation, &shape), backlog: 42}
	shape.ID, shape.Base = "new", routing.Stem("orders")+"new"
	f.spec.Generation = shape
	plan, err := decide(l, &r, &f)
	if err != nil {
		return nil, err.Error()
	}
	var text strings.Builder
	_ = plan.Print(&text)
	return plan, text.String()
}

func TestPlans(t *testing.T) {
	limited := func(l *layout.Layout) { l.Arguments = wire.Table{}.Append("x-max-length", wire.Long(9)) }
	for _, c := range []struct {
		name    string
		layout  *layout.Layout
		request Request
		// action is "" for a request that is refused.
		action Action
		says   []string
	}{
		{"the same", layoutOn(routing.Classic), Request{Shards: 2, Weights: []int{1, 1}}, ActionNone, []string{"stays"}},
		{"more", layoutOn(routing.Classic, weighted), Request{Shards: 3}, ActionChange,
			[]string{"42 messages", "orders.new-2", "removes  shardproxy.q.orders.old-0", "all equal"}},
		{"weights stay", layoutOn(routing.Classic, weighted), Request{Backend: routing.Quorum}, ActionChange, []string{"2 quorum shards by routing-key with weights [2 1]"}},
		{"to a stream", layoutOn(routing.Classic, limited), Request{Backend: routing.Stream}, ActionChange,
			[]string{"retention", "fsync", "priorities"}},
		{"from a stream", layoutOn(routing.Stream), Request{Backend: routing.Quorum}, ActionChange, []string{"keeps    shardproxy.q.orders.old", "no replay"}},
		{"again", layoutOn(routing.Stream, changing), Request{}, ActionFollow, []string{"from     2 quorum", "under way"}},
		{"force", layoutOn(routing.Stream, changing), Request{Force: true}, ActionForce, []string{"order:"}},
		{"settings under way", layoutOn(routing.Stream, changing), Request{Dispatch: Dispatch{Order: routing.OrderStrict, MaxDeliveries: 3}}, ActionFollow,
			[]string{"max_deliveries: 3", "order: strict"}},
		{"rival", layoutOn(routing.Stream, changing), Request{Shards: 3}, "", []string{"under way"}},
		{"finer with the same key", layoutOn(routing.Classic), Request{Shards: 3, Finer: true}, "", []string{"--key"}},
		{"retention on queues", layoutOn(routing.Classic), Request{MaxAge: time.Hour}, "", []string{"for streams"}},
		{"from the plugin", layoutOn(routing.Plugin, adopted), Request{Backend: routing.Stream}, ActionChange, []string{"keeps    " + pluginQueue}},
		{"reshard the plugin", layoutOn(routing.Plugin, adopted), Request{Shards: 3}, "", []string{"migrate --to"}},
		{"finish too soon", layoutOn(routing.Plugin, adopted), Request{Finish: true}, "", []string{"--to first"}},
		{"finish blind", layoutOn(routing.Stream, leftPlugin), Request{Finish: true}, "", []string{"--management"}},
		{"back to the plugin", layoutOn(routing.Stream, leftPlugin), Request{Backend: routing.Plain}, ActionChange, []string{"to       1 queues of the sharding plugin"}},
	} {
		plan, text := planText(c.layout, c.request)
		if plan == nil {
			plan = &Plan{}
		}
		if plan.Action != c.action || slices.ContainsFunc(c.says, func(words string) bool { return !strings.Contains(text, words) }) {
			t.Errorf("%s: want %q with %q, got %q:\n%s", c.name, c.action, c.says, plan.Action, text)
		}
	}
}

func TestProgressOnATerminal(t *testing.T) {
	var out strings.Builder
	var m meter
	s, start := screen{out: &out, terminal: true}, time.Unix(1, 0)
	look := func(seconds int, remaining int64, blocker string) string {
		out.Reset()
		s.show(m.observe(sample{remaining, 2, []string{"a"}, []string{blocker}}, start.Add(time.Duration(seconds)*time.Second)))
		return out.String()
	}
	look(0, 400, "early")
	if got, want := look(10, 300, "early"), eraseLine+"[######------------------] 300 messages left, 1 of 2 shards drained, about 30s"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := look(13, 300, "held \x1b for 3 s"); !strings.Contains(got, `Waiting: held \x1b for 3 s`+"\n") || strings.Contains(got, "about") {
		t.Errorf("a stall shows as %q", got)
	}
	if got := look(14, 300, "held \x1b for 4 s"); strings.Contains(got, "Waiting") {
		t.Errorf("a blocker is named again: %q", got)
	}
}

func TestOverrideCommandIsQuotedAndKeepsOtherSettings(t *testing.T) {
	current := management.Policy{Priority: 4, Definition: map[string]any{"shards-per-node": 2, "federation-upstream": "east"}}
	got, err := overrideCommand("/", "it's.hot", "inlet", &current)
	want := `rabbitmqctl set_policy -p / --apply-to exchanges --priority 5 'shardproxy.finish.it'\''s.hot' '^it'\''s\.hot$' ` +
		`'{"alternate-exchange":"inlet","federation-upstream":"east"}'`
	if got != want || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
}
