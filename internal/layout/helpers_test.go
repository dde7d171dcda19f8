package layout

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

const queue = "orders"

func generation(id string, backend routing.Backend, shards int) routing.Generation {
	return routing.Generation{
		ID: id, Backend: backend, Shards: shards, Key: routing.ByRoutingKey(), Prefetch: 10, Base: routing.Stem(queue) + id,
	}
}

func external(id string, backend routing.Backend, queues ...string) routing.Generation {
	g := generation(id, backend, len(queues))
	g.Base, g.Queues = "", queues
	return g
}

func specOf(g routing.Generation) *Spec {
	return &Spec{Kind: routing.KindQueue, Order: routing.OrderKey, Generation: g}
}

func proposal(from string, g routing.Generation) Propose {
	return Propose{Proposal: &Proposal{Queue: queue, From: from, Spec: *specOf(g)}}
}

func ref(generation string) Ref { return Ref{queue, generation} }

func readOf(generation, group string, round int, shards ...int) Read {
	return Read{ref(generation), group, round, shards}
}

func marshal(t testing.TB, value any) []byte {
	t.Helper()
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func encode(t testing.TB, r Record, nonce ...string) []byte {
	t.Helper()
	data, err := Encode(r, strings.Join(nonce, ""))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// history applies records, and checks for each what must hold for all.
type history struct {
	*State
	t testing.TB
}

func newHistory(t testing.TB) *history { return &history{&State{}, t} }

// withQueue starts from a first layout that had no backlog.
func withQueue(t testing.TB, g routing.Generation) *history {
	h := newHistory(t)
	h.change("", g)
	return h
}

func (h *history) layout() *Layout { return h.Layouts[queue] }

func (h *history) change(from string, g routing.Generation) {
	h.t.Helper()
	h.accept(proposal(from, g), Open{g.ID})
}

func (h *history) accept(records ...Record) {
	h.t.Helper()
	h.expect(nil, records...)
}

func (h *history) expect(want error, records ...Record) {
	h.t.Helper()
	for _, r := range records {
		decoded, _, err := Decode(encode(h.t, r))
		if err != nil {
			h.t.Fatalf("%T: %v", r, err)
		}
		if verdict := h.apply(decoded); !errors.Is(verdict, want) {
			h.t.Fatalf("%T: got verdict %v, want %v", r, verdict, want)
		}
	}
}

func (h *history) apply(r Record) error {
	h.t.Helper()
	earlier, was := h.State, marshal(h.t, h.State)
	next, verdict := earlier.Apply(r)
	is := marshal(h.t, next)
	again, _ := next.Apply(r)
	restored, _, err := Decode(encode(h.t, Snapshot{State: next}))
	switch {
	case !bytes.Equal(was, marshal(h.t, earlier)) || !bytes.Equal(is, marshal(h.t, next)):
		h.t.Fatalf("%T changed an earlier state", r)
	case verdict != nil && next != earlier:
		h.t.Fatalf("%T was refused, but took effect", r)
	case !bytes.Equal(is, marshal(h.t, again)):
		h.t.Fatalf("%T twice gives\n%s\nand once\n%s", r, marshal(h.t, again), is)
	case err != nil || !bytes.Equal(is, marshal(h.t, restored.(Snapshot).State)) || restored.(Snapshot).State.size() != next.size():
		h.t.Fatalf("after %T, a snapshot does not restore %s: %v", r, is, err)
	}
	h.State = next
	return verdict
}

// equal compares as JSON.
func (h *history) equal(got any, want string) {
	h.t.Helper()
	if text := string(marshal(h.t, got)); text != want {
		h.t.Fatalf("got %s, want %s", text, want)
	}
}

func (h *history) discarded() []string {
	ids := []string{}
	for _, g := range h.Discarded {
		ids = append(ids, g.ID)
	}
	return ids
}
