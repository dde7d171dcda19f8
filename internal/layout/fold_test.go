package layout

import (
	"bytes"
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

func ignore(string, error) {}

func TestResumeFromAnyTailAgreesOrRefuses(t *testing.T) {
	fold := &Fold{State: &State{}}
	var entries []Entry
	add := func(data []byte) {
		entries = append(entries, Entry{Offset: fold.Next, Data: data})
		_, _ = fold.Apply(entries[len(entries)-1])
	}
	var through int64
	for i := range 2*SnapshotRecords + 10 {
		snapshot, due := fold.Snapshot(strconv.Itoa(i - 1))
		// Another sidecar's record lands between a snapshot's making and its place.
		add(encode(t, Note{Key: strconv.Itoa(i % 5), Value: []byte(strconv.Itoa(i))}, strconv.Itoa(i)))
		if due {
			through = snapshot.Through
			add(encode(t, snapshot))
			add(encode(t, Register{Writer: strconv.Itoa(i)}))
			add([]byte("not a record"))
		}
	}
	if len(fold.State.Writers) != 2 {
		t.Fatalf("%d snapshots were due, want 2", len(fold.State.Writers))
	}
	for start := range entries {
		// Far from a snapshot, one tail is much like the next.
		if offset := (start + 8) % SnapshotRecords; offset > 16 && offset%32 != 0 {
			continue
		}
		resumed, ok := Resume(entries[start:], ignore)
		if ok != (int64(start) <= through+1) {
			t.Fatalf("from %d, with a snapshot through %d: resumed is %t", start, through, ok)
		}
		if ok && (resumed.Next != fold.Next || !bytes.Equal(marshal(t, resumed.State), marshal(t, fold.State))) {
			t.Fatalf("from %d the state differs", start)
		}
	}
}

func TestLargeRecordsBringASnapshotSooner(t *testing.T) {
	fold := &Fold{State: &State{}}
	_, _ = fold.Apply(Entry{Data: make([]byte, snapshotBytes)})
	_, _ = fold.Apply(Entry{Offset: 1, Data: encode(t, Peer{}, "n")})
	if _, due := fold.Snapshot("n"); !due {
		t.Error("no snapshot is due")
	}
}

func TestOneAuthorAtATimeIsAskedForASnapshot(t *testing.T) {
	fold := &Fold{State: &State{}}
	var asked []int
	for i := 1; i <= 2*SnapshotRecords; i++ {
		nonce, _ := fold.Apply(Entry{Offset: fold.Next, Data: encode(t, Peer{}, strconv.Itoa(i))})
		if _, due := fold.Snapshot(nonce); due {
			asked = append(asked, i)
		}
	}
	if !slices.Equal(asked, []int{SnapshotRecords, 2 * SnapshotRecords}) {
		t.Errorf("while none came, the authors of %v were asked", asked)
	}
}

func TestNewerRecordStopsTheFold(t *testing.T) {
	h := withQueue(t, generation("a", routing.Stream, 1))
	h.change("a", generation("b", routing.Stream, 1))
	h.accept(Force{Ref: ref("a")}, readOf("a", "", Drained, 0), Cut{Ref: ref("a")}, readOf("a", "", Emptied, 0), Retire{Ref: ref("a")})
	h.change("b", generation("c", routing.Quorum, 1))
	seed := string(encode(t, proposal("", generation("a", routing.Classic, 1))))
	snapshot := string(encode(t, Snapshot{State: h.State}))
	for name, edit := range map[string][3]string{
		"version":           {seed, `"v":1`, `"v":2`},
		"type":              {seed, `"propose"`, `"split"`},
		"field":             {seed, `"v":1`, `"v":1,"hash":"sip"`},
		"nested field":      {seed, `"shards":1`, `"shards":1,"hash":"sip"`},
		"type of a field":   {seed, `"shards":1`, `"shards":[1]`},
		"backend":           {seed, `"classic"`, `"tape"`},
		"kind":              {seed, `"kind":"queue"`, `"kind":"topic"`},
		"order":             {seed, `"order":"key"`, `"order":"causal"`},
		"key source":        {seed, `"v2:routing-key"`, `"xml:id"`},
		"raised limit":      {seed, `"shards":1`, `"shards":5000`},
		"round":             {string(encode(t, readOf("a", "", Emptied, 0))), `"round":2`, `"round":3`},
		"field of a state":  {snapshot, `"name"`, `"paused":true,"name"`},
		"round of a state":  {snapshot, `"AA=="`, `"Aw=="`},
		"kept generation's": {snapshot, `"id":"a","backend":"stream"`, `"id":"a","backend":"tape"`},
	} {
		t.Run(name, func(t *testing.T) {
			newer, later := strings.Replace(edit[0], edit[1], edit[2], 1), encode(t, Register{Writer: "w"})
			var verdict error
			for _, start := range []int64{0, 7} {
				fold, ok := Resume([]Entry{{start, []byte(newer)}, {start + 1, later}}, func(_ string, err error) { verdict = err })
				if !ok || !fold.Newer || !errors.Is(verdict, ErrNewer) || len(fold.State.Writers)+len(fold.State.Proposals) > 0 {
					t.Fatalf("%s was read: %+v", newer, fold)
				}
				fold.asked = "n"
				if _, due := fold.Snapshot("n"); due {
					t.Error("a state that lacks a record would be snapshotted")
				}
			}
			if _, _, err := Decode([]byte(`{"optional":true,` + newer[1:])); !errors.Is(err, ErrSkip) {
				t.Errorf("as an optional record: %v", err)
			}
		})
	}
}

func TestStrayBytesAreSkipped(t *testing.T) {
	for _, stray := range []string{"", "hello", "{}", "[1]", "null", `{"v":0,"type":"init"}`, `{"v":1`} {
		if _, _, err := Decode([]byte(stray)); !errors.Is(err, ErrSkip) {
			t.Errorf("%q: %v", stray, err)
		}
	}
}

func TestInvalidRecordIsNotWritten(t *testing.T) {
	for _, r := range []Record{nil, Amend{}, proposal("", generation("a", routing.Classic, 0))} {
		if data, err := Encode(r, ""); err == nil {
			t.Errorf("wrote %s", data)
		}
	}
}
