package layout

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

// The stored form of a cancellation is pinned, since later releases must fold it alike.
func TestACancellationIsStoredAsAChainOnlyWhileItLasts(t *testing.T) {
	fold := &Fold{State: &State{}}
	apply := func(want error, format string, args ...any) {
		t.Helper()
		record := `{"v":1,` + fmt.Sprintf(format, args...) + `}`
		if _, verdict := fold.Apply(Entry{Offset: fold.Next, Data: []byte(record)}); !errors.Is(verdict, want) {
			t.Fatalf("%s: the verdict is %v, want %v", record, verdict, want)
		}
	}
	propose := func(want error, from, id, more string) {
		t.Helper()
		apply(want, `"type":"propose","proposal":{"queue":"q","from":%q,"spec":{"kind":"queue","order":"key","generation":`+
			`{"id":%q,"backend":"classic","shards":1,"key":["routing-key"],"prefetch":1,"base":"shardproxy.q.q.%[2]s"}},"at":"2001-01-01T00:00:00Z"%[3]s}`, from, id, more)
		if want == nil {
			apply(nil, `"type":"open","generation":%q`, id)
		}
	}
	stores := func(text string) bool {
		snapshot, _ := Encode(fold.Record(), "")
		_, _, err := Decode(snapshot)
		return err == nil && strings.Contains(string(snapshot), text)
	}
	propose(nil, "", "a", "")
	propose(nil, "a", "b", "")
	propose(ErrBusy, "b", "c", "")
	propose(nil, "b", "c", `,"supersedes":true,"cancels":true`)
	if !stores(`"superseded":[{"generation":{"id":"b"`) || !stores(`"cancelled":true`) {
		t.Error("the snapshot lacks the chain")
	}
	apply(ErrStale, `"type":"force","queue":"q","generation":"a"`)

	for _, step := range []string{`"type":"read","round":1,"shards":[0]`, `"type":"cut"`, `"type":"read","round":2,"shards":[0]`, `"type":"retire"`} {
		apply(nil, `%s,"queue":"q","generation":"b"`, step)
	}
	if l := fold.State.Layouts["q"]; l.Gates("")[0] || l.Old.Generation.ID != "a" || stores("superseded") {
		t.Errorf("with the cancelled generation gone, the layout is %+v", l)
	}
}

func TestAWritersNameGivesItsMemberAndHeartbeat(t *testing.T) {
	const member = "pod.1-2ms-abcdefgh"
	for writer, heartbeat := range map[string]time.Duration{WriterName(member, 3, 1500*time.Millisecond): 1500 * time.Millisecond, member + ".3": 0} {
		if MemberOf(writer) != member || HeartbeatOf(writer) != heartbeat {
			t.Errorf("%s is of %s, with heartbeat %s", writer, MemberOf(writer), HeartbeatOf(writer))
		}
	}
}
