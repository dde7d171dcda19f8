package layout

import (
	"bytes"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"testing"
)

// The files in testdata are format version 1. Logs like
// them are on users' brokers, so they may gain lines but never change.
func golden(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return bytes.TrimSpace(data)
}

func TestVersion1LogFoldsAsItAlwaysHas(t *testing.T) {
	h, seen := newHistory(t), map[reflect.Type]bool{}
	for line := range bytes.SplitSeq(golden(t, "v1.log"), []byte("\n")) {
		record, nonce, err := Decode(line)
		// This release marks no record as optional.
		if err != nil || !bytes.Equal(encode(t, record, nonce), bytes.Replace(line, []byte(`"optional":true,`), nil, 1)) {
			t.Fatalf("%s does not read back: %v", line, err)
		}
		seen[reflect.TypeOf(record)] = true
		if snapshot, ok := record.(Snapshot); ok {
			h.equal(h.State, string(marshal(t, snapshot.State)))
		}
		h.accept(record)
	}
	var want bytes.Buffer
	if err := json.Compact(&want, golden(t, "v1.state.json")); err != nil {
		t.Fatal(err)
	}
	h.equal(h.State, want.String())
	for name, kind := range kinds {
		// A restore has a sample of its own.
		if !seen[reflect.TypeOf(kind)] && name != "restore" {
			t.Errorf("the log has no %s record", name)
		}
	}
}

// FuzzLog puts a line anywhere in the golden log, or in place of one of its lines.
func FuzzLog(f *testing.F) {
	lines := bytes.Split(golden(f, "v1.log"), []byte("\n"))
	for i, line := range lines {
		f.Add(line, uint8(i+3), i%2 == 0)
	}
	f.Add([]byte(`{"v":1,"type":"snapshot","state":{"layouts":{"orders":null}}}`), uint8(0), false)
	f.Add([]byte(`{"v":1,"type":"init","secret":""}`), uint8(0), false)
	f.Fuzz(func(t *testing.T, line []byte, position uint8, replaces bool) {
		at := int(position) % len(lines)
		end := at
		if replaces {
			end++
		}
		h := newHistory(t)
		for i, line := range slices.Concat(lines[:at], [][]byte{line}, lines[end:]) {
			record, _, err := Decode(line)
			switch snapshot, isSnapshot := record.(Snapshot); {
			case err != nil:
			case isSnapshot:
				h.State = snapshot.State
			case i == at:
				_ = h.apply(record)
			default:
				h.State, _ = h.Apply(record)
			}
			askEverything(h.State)
		}
	})
}

// askEverything makes the calls that index into a state.
func askEverything(s *State) {
	for _, l := range s.Layouts {
		l.Gates("")
		l.QueueType()
		Overlay(l.Arguments)
		for _, g := range l.Generations() {
			l.ShardsOf(g)
		}
		if l.Old != nil {
			l.Old.Finished()
			l.Old.Unfinished("")
			l.Old.Done("audit", l.Old.Generation.Shards-1)
		}
	}
	for _, g := range s.Discarded {
		g.ShardNames()
	}
}
