package layout

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

// journal is a log with its fold.
type journal struct {
	Fold
	t       *testing.T
	entries []Entry
}

func newJournal(t *testing.T, secret string) *journal {
	j := &journal{Fold: Fold{State: &State{}}, t: t}
	if secret != "" {
		j.add(nil, Init{Secret: []byte(secret)})
	}
	return j
}

func (j *journal) add(want error, records ...Record) *Fold {
	j.t.Helper()
	for _, r := range records {
		earlier, was := j.State, marshal(j.t, j.State)
		j.entries = append(j.entries, Entry{Offset: j.Next, Data: encode(j.t, r)})
		if _, verdict := j.Apply(j.entries[len(j.entries)-1]); !errors.Is(verdict, want) {
			j.t.Fatalf("%T: got verdict %v, want %v", r, verdict, want)
		}
		if !bytes.Equal(was, marshal(j.t, earlier)) {
			j.t.Fatalf("%T changed an earlier state", r)
		}
	}
	fold := j.Fold
	return &fold
}

func (j *journal) open(name, from, id string) *Fold {
	j.t.Helper()
	r := proposal(from, generation(id, routing.Classic, 1))
	r.Queue = name
	return j.add(nil, r, Open{id})
}

func (j *journal) expect(want map[string]string) {
	j.t.Helper()
	got := map[string]string{}
	for name, l := range j.State.Layouts {
		got[name] = l.Generation.ID
	}
	if !maps.Equal(got, want) {
		j.t.Fatalf("the generations are %v, want %v", got, want)
	}
}

func TestRivalRestoresEndAtTheNewest(t *testing.T) {
	deleted := newJournal(t, "secret")
	older := deleted.open(queue, "", "a")
	deleted.open(queue, "a", "b")
	newer := deleted.open("other", "", "c")

	for verdict, rivals := range map[error][]*Fold{nil: {older, newer}, ErrStale: {newer, older}} {
		j := newJournal(t, "")
		first := j.add(nil, rivals[0].Restoration())
		if j.Covers(newer) != (rivals[0] == newer) {
			t.Errorf("Covers is %v", j.Covers(newer))
		}
		j.add(verdict, rivals[1].Restoration())
		j.expect(map[string]string{queue: "b", "other": "c"})
		if !j.Covers(older) || !j.Covers(newer) || !j.Supersedes(newer) || !j.State.SameLog(first.State) || j.State.SameLog(newer.State) {
			t.Errorf("the log stands at %+v", j.State.Restored)
		}
	}
}

func TestALateRestoreUndoesNothing(t *testing.T) {
	deleted := newJournal(t, "secret")
	deleted.open("resharded", "", "a")
	deleted.open("used", "", "b")
	older := deleted.open(queue, "", "c")
	newer := deleted.open("used", "b", "d")

	j := newJournal(t, "")
	j.add(nil, older.Restoration(), Delete{Ref: ref("c")}, Lock{Queue: "used", Writer: "w"})
	j.open("resharded", "a", "e")
	j.add(nil, newer.Restoration())
	j.expect(map[string]string{"resharded": "e", "used": "d"})
}

func TestARestoreOverrulesASidecarThatKnewNothing(t *testing.T) {
	deleted := newJournal(t, "secret")
	deleted.open("both", "", "a")
	known := deleted.open(queue, "", "b")

	j := newJournal(t, "fresh")
	j.open("both", "", "c")
	fresh := j.open("new", "", "d")
	j.add(nil, proposal("", generation("e", routing.Classic, 1)), known.Restoration(), fresh.Restoration())
	j.add(ErrStale, Open{"e"})
	j.expect(map[string]string{queue: "b", "both": "c", "new": "d"})
	if displaced := j.State.Displaced(known.State); string(j.State.Secret) != "secret" || !slices.Equal(displaced, []string{"both"}) {
		t.Errorf("the secret is %q, and %v are displaced", j.State.Secret, displaced)
	}
}

func TestARestoreLeadsToNoDeletion(t *testing.T) {
	deleted := newJournal(t, "secret")
	older := deleted.open(queue, "", "a")
	deleted.add(nil, proposal("a", generation("b", routing.Classic, 1)), Abandon{"b"})
	newer := deleted.add(nil, proposal("a", generation("c", routing.Classic, 1)), AddGroup{Queue: queue, Group: "audit"})

	j := newJournal(t, "")
	j.add(nil, older.Restoration(), Delete{Ref: ref("a")}, newer.Restoration())
	j.expect(map[string]string{queue: "a"})
	if len(j.State.Proposals)+len(j.State.Discarded) > 0 {
		t.Errorf("the state is %+v", j.State)
	}
}

func TestAFreshStartIsTheSameForAllReaders(t *testing.T) {
	j := newJournal(t, "secret")
	saved := j.open(queue, "", "a")
	running := j.open("other", "", "b")
	afresh := saved.Restoration()
	afresh.Afresh = true
	first := j.add(nil, SnapshotRequest(), afresh)
	j.add(nil, afresh, running.Restoration())
	j.expect(map[string]string{queue: "a", "other": "b"})
	if first.State.SameLog(running.State) || first.State.SameLog(j.State) {
		t.Error("a running sidecar would not notice the fresh start")
	}
	ignore := func(string, error) {}
	for from := running.Next; from <= first.Next; from++ {
		if late, whole := Resume(j.entries[from:], ignore); !whole || !bytes.Equal(marshal(t, late.State), marshal(t, j.State)) {
			t.Errorf("from offset %d, a reader has %+v", from, late)
		}
	}
	if _, whole := saved.Continue(j.entries[saved.Next+1:], ignore); whole {
		t.Error("a fold went on over a gap")
	}
}

func TestASnapshotOfADeletedLogDelaysNoOther(t *testing.T) {
	j := newJournal(t, "secret")
	j.add(ErrStale, Snapshot{Through: 1 << 20, State: j.State})
	if j.records < 0 {
		t.Errorf("the next snapshot is due in %d records", SnapshotRecords-j.records)
	}
}

func TestARestoredLogFoldsAsItAlwaysHas(t *testing.T) {
	j := newJournal(t, "")
	for line := range bytes.SplitSeq(golden(t, "restored.log"), []byte("\n")) {
		record, nonce, err := Decode(line)
		if err != nil || !bytes.Equal(encode(t, record, nonce), line) {
			t.Fatalf("%s does not read back: %v", line, err)
		}
		if _, verdict := j.Apply(Entry{Offset: j.Next, Data: line}); verdict != nil {
			t.Fatalf("%s: %v", line, verdict)
		}
	}
	var want bytes.Buffer
	if err := json.Compact(&want, golden(t, "restored.backup.json")); err != nil {
		t.Fatal(err)
	}
	saved, err := FoldOf(want.Bytes())
	if got := encode(t, j.Record()); err != nil || !bytes.Equal(got, want.Bytes()) || saved.Position() != j.Position() {
		t.Errorf("the backup is %s; reading the stored one gave %v", got, err)
	}
}
