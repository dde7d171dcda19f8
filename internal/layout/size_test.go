package layout

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

func TestFullStateFitsASnapshotAndCanShrink(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 1))
	h.change("a", generation("b", routing.Classic, 1))
	state, serial := h.State, 0
	try := func(r Record) (err error) {
		state, err = state.Apply(r)
		return err
	}
	// fill adds ever smaller things until hardly a byte is left.
	fill := func(add func(name string, size int) error) {
		for size := 1 << 20; size > 0; size /= 8 {
			var err error
			for ; err == nil && serial < 200; serial++ {
				err = add(strconv.Itoa(serial), size)
			}
			if !errors.Is(err, ErrLimit) {
				t.Fatalf("got %v, want the limit", err)
			}
		}
	}
	fill(func(name string, size int) error {
		seed := proposal("", generation(name, routing.Classic, 1))
		seed.Queue, seed.Spec.Arguments = name, wire.Table{}.Append("x", wire.Bytes(make([]byte, size)))
		if err := try(seed); err != nil {
			return err
		}
		return try(Open{name})
	})
	if err := try(Register{Writer: strings.Repeat("w", 370<<10)}); err != nil {
		t.Fatalf("the queues left no room for sidecars: %v", err)
	}
	if err := try(Register{Writer: strings.Repeat("x", 20<<10)}); !errors.Is(err, ErrLimit) {
		t.Fatalf("got %v, want the limit", err)
	}
	snapshot := encode(t, Snapshot{State: state})
	if over := len(snapshot) - state.size(); over < 0 || over > 100 || sizeLimit(Cut{})+100 > MaxRecordBytes {
		t.Errorf("a state of size %d takes %d bytes", state.size(), len(snapshot))
	}
	for _, r := range []Record{
		Force{Ref: ref("a")}, readOf("a", "", Drained, 0), Cut{Ref: ref("a")}, readOf("a", "", Emptied, 0),
		Retire{Ref: ref("a")}, Delete{Ref: ref("a")}, Swept{"a"},
	} {
		if err := try(r); err != nil {
			t.Errorf("%T in a full state: %v", r, err)
		}
	}
}

func TestTheMostQueuesOfAnOrdinarySizeFit(t *testing.T) {
	l := *withQueue(t, generation("0123abcd", routing.Quorum, 64)).layout()
	l.Arguments = wire.Table{}.Append("x-queue-type", wire.String("quorum")).Append("x-dead-letter-exchange", wire.String("dead"))
	l.Declared, l.Inlets = &Declaration{Durable: true, Arguments: l.Arguments}, []string{queue}
	if l.measure(); l.size*MaxLayouts > sizeLimit(Open{}) {
		t.Errorf("%d layouts of %d bytes do not fit", MaxLayouts, l.size)
	}
}

func TestStateStaysSmallOverManyRestarts(t *testing.T) {
	restarts := 100_000
	if testing.Short() {
		restarts /= 10
	}
	// Each sidecar looks at a few writers soon after it starts, and drops the dead.
	const surveyed = 8
	state := &State{}
	for i := range restarts {
		writer := fmt.Sprint("w", i)
		state, _ = state.Apply(Peer{Address: writer})
		state, _ = state.Apply(Register{Writer: writer})
		switch stopsCleanly := i < restarts/2; {
		case stopsCleanly:
			state, _ = state.Apply(Gone{Writers: []string{writer}})
		case i%4 == 0:
			// The other three crash before their survey.
			state, _ = state.Apply(Gone{Writers: state.Writers[:min(surveyed, len(state.Writers)-1)]})
		}
		if len(state.Writers) > surveyed {
			t.Fatalf("%d writers after %d restarts", len(state.Writers), i)
		}
	}
	if size := len(marshal(t, state)); size > 1024 {
		t.Errorf("the state takes %d bytes", size)
	}
}
