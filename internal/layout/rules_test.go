package layout

import (
	"strconv"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

// progress checks the round that a change is in, and whether it is drained and finished.
func (h *history) progress(round int, drained, finished bool) {
	h.t.Helper()
	if old := h.layout().Old; old.Round() != round || old.Reached(Drained) != drained || old.Finished() != finished {
		h.t.Fatalf("got round %d, drained %t and finished %t", old.Round(), old.Reached(Drained), old.Finished())
	}
}

func forwarded(l *Layout) []string {
	if inlet := l.Inlet(); inlet != nil {
		return inlet.Queues
	}
	return nil
}

func TestChangeTakesItsStepsInOrder(t *testing.T) {
	h := withQueue(t, generation("a", routing.Quorum, 2))
	h.accept(Register{Writer: "w1"}, Note{Key: NoteKey("a", "n"), Value: []byte{1}})
	h.change("a", generation("b", routing.Quorum, 4))
	h.progress(0, false, false)
	h.expect(ErrStale, readOf("a", "", Drained, 0), Switched{ref("b"), "w1"})

	h.accept(Switched{ref("a"), "w1"})
	h.progress(Drained, false, false)
	h.expect(ErrStale, readOf("a", "", Emptied, 0), readOf("a", "", 0, 0))
	h.equal(h.layout().Gates(""), "[false,false,false,false]")
	h.accept(readOf("a", "", Drained, 0, -1, 2))
	h.equal(h.layout().Gates(""), "[true,false,true,false]")
	h.equal(h.layout().Old.Unfinished(""), "[1]")
	h.expect(ErrBusy, Cut{Ref: ref("a")}, Retire{Ref: ref("a")})

	h.accept(readOf("a", "any group", Drained, 1))
	h.progress(Drained, true, false)
	h.expect(ErrBusy, Retire{Ref: ref("a")})
	h.accept(Cut{Ref: ref("a")})
	h.progress(Emptied, true, false)
	h.accept(readOf("a", "", Emptied, 0, 1), readOf("a", "", Drained, 0))
	h.progress(Emptied, true, true)

	h.accept(Retire{Ref: ref("a")})
	h.equal([]any{h.layout().Old, h.layout().ID, h.discarded(), len(h.Notes)}, `[null,"a",["a"],0]`)
	h.accept(Swept{"a"})
	h.equal(h.discarded(), "[]")
}

func TestAdoptedQueueIsLeftAfterOneRoundAndNeverDeleted(t *testing.T) {
	h, plain := newHistory(t), external("p", routing.Plain, queue)
	seed := proposal("", generation("a", routing.Classic, 2))
	seed.Before, seed.Spec.Inlets = &plain, []string{queue}
	h.accept(seed, Open{"a"})
	h.equal([]any{h.layout().Gates(""), forwarded(h.layout())}, "[[false,false],null]")
	h.accept(readOf("p", "", Drained, 0))
	h.progress(Drained, true, true)
	h.accept(Retire{Ref: ref("p")})
	h.equal([]any{h.discarded(), forwarded(h.layout())}, `[[],["orders"]]`)
}

func TestForceOpensTheGates(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 2))
	h.change("a", generation("b", routing.Classic, 1))
	h.accept(Force{Ref: ref("a")})
	h.equal(h.layout().Gates(""), "[true]")
	h.expect(ErrBusy, Retire{Ref: ref("a")})
}

func TestOfRivalsTheFirstToOpenWins(t *testing.T) {
	h := newHistory(t)
	h.accept(proposal("", generation("a", routing.Classic, 1)))
	h.expect(ErrBusy, proposal("", generation("x", routing.Classic, 1)))
	h.expect(ErrNoQueue, proposal("a", generation("x", routing.Classic, 1)))
	h.accept(Open{"a"})
	h.expect(ErrExists, proposal("", generation("x", routing.Classic, 1)))

	// Retiring the old generation would delete the new one's shards.
	h.expect(ErrStale, proposal("a", generation("a", routing.Classic, 2)))

	h.accept(proposal("a", generation("b", routing.Classic, 2)))
	h.change("a", generation("c", routing.Classic, 3))
	h.expect(ErrStale, Open{"b"}, proposal("a", generation("x", routing.Classic, 1)))
	h.expect(ErrBusy, proposal("c", generation("x", routing.Classic, 1)))
	// A command that cannot tell whether it has won may abandon what has opened.
	h.accept(Abandon{"c"})
	h.equal([]any{h.layout().Generation.ID, h.discarded(), len(h.Proposals)}, `["c",["b"],0]`)
}

func TestAbandonedGenerationCannotComeBack(t *testing.T) {
	h, seed := newHistory(t), proposal("", generation("a", routing.Classic, 1))
	h.accept(seed, Abandon{"a"})
	h.expect(ErrStale, seed, Open{"a"})
	h.equal(h.discarded(), `["a"]`)
}

func TestChangeWaitsForTheWritersItBeganWith(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 1))
	h.accept(Register{Writer: "w1"}, Register{Writer: "w2"})
	h.change("a", generation("b", routing.Classic, 2))
	h.accept(Register{Writer: "new"}, Register{Writer: "w1b", Gone: []string{"w1", ""}})
	h.equal([]any{h.layout().Old.Writers, h.layout().Exclusive}, `[["w2","w1b"],""]`)
	h.accept(Gone{Writers: []string{"w2"}}, Switched{ref("a"), "w1"})
	h.equal([]any{h.layout().Old.Writers, h.Writers}, `[["w1b"],["new","w1b"]]`)
}

func TestEachGroupReadsAnOldStreamForItself(t *testing.T) {
	h := withQueue(t, generation("a", routing.Stream, 1))
	h.accept(AddGroup{Queue: queue, Group: "fast"}, AddGroup{Queue: queue, Group: "absent"})
	h.change("a", generation("b", routing.Stream, 1))
	h.accept(readOf("a", "fast", Drained, 0))
	h.equal([]any{h.layout().Gates("fast"), h.layout().Gates("absent")}, "[[true],[false]]")
	h.expect(ErrBusy, Cut{Ref: ref("a")})
	h.accept(RemoveGroup{Queue: queue, Group: "absent"}, Cut{Ref: ref("a")}, readOf("a", "fast", Emptied, 0), Retire{Ref: ref("a")})
	h.equal([]any{len(h.layout().Kept), h.discarded()}, "[1,[]]")
	h.expect(ErrStale, Release{Ref: ref("b")})
	h.accept(Release{Ref: ref("a")})
	h.equal([]any{len(h.layout().Kept), h.discarded()}, `[0,["a"]]`)
}

func TestGroupThatArrivesDuringAChangeReadsTheBacklogFirst(t *testing.T) {
	h := withQueue(t, generation("a", routing.Stream, 1))
	h.change("a", generation("b", routing.Stream, 1))
	h.accept(AddGroup{Queue: queue, Group: "billing"})
	h.equal([]any{h.layout().Old.Unfinished("billing"), h.layout().Gates("billing")}, "[[0],[false]]")
	h.accept(readOf("a", "billing", Drained, 0), Cut{Ref: ref("a")})
}

func TestResetGivesAnEpochAndForgetsThePurge(t *testing.T) {
	h := withQueue(t, generation("a", routing.Stream, 1))
	purge := Purged{Ref: ref("earlier queue")}
	purge.Purge = &Purge{Offsets: map[string][]uint64{"a": {5}}}
	h.expect(ErrStale, purge)
	purge.Generation = "a"
	h.accept(purge, AddGroup{Queue: queue, Group: "g"})
	h.equal(h.layout().Purge, `{"offsets":{"a":[5]}}`)
	h.accept(AddGroup{Queue: queue, Group: "g", Epoch: "e2"}, AddGroup{Queue: queue, Group: "g"})
	h.equal([]any{h.layout().Purge, h.layout().Groups}, `[null,{"g":"e2"}]`)
}

func TestLockFollowsItsWriter(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 1))
	h.accept(Lock{queue, "w1"}, Unlock{queue, "w2"})
	h.expect(ErrLocked, Lock{queue, "w2"})
	h.accept(Register{Writer: "w1b", Gone: []string{"w1"}})
	h.equal(h.layout().Exclusive, `"w1b"`)
	h.accept(Gone{Writers: []string{"w1b"}}, Lock{queue, "w2"}, Unlock{queue, "w2"})
	h.equal(h.layout().Exclusive, `""`)
}

func TestAmendNeverMovesAKey(t *testing.T) {
	amend := func(g routing.Generation) Amend {
		spec := specOf(g)
		spec.MaxDeliveries, spec.Kind = 3, routing.KindExchange
		return Amend{Queue: queue, Spec: spec}
	}
	h := withQueue(t, generation("a", routing.Classic, 2))
	h.expect(ErrStale, amend(generation("b", routing.Classic, 2)))
	h.accept(amend(generation("a", routing.Quorum, 5)))
	h.equal([]any{h.layout().Generation.Shards, h.layout().Kind, h.layout().MaxDeliveries}, `[2,"queue",3]`)

	h = withQueue(t, external("a", routing.Plugin, "q0"))
	shuffled := amend(external("a", routing.Plugin, "q1", "q0", "q2"))
	shuffled.Spec.Revision = 1
	h.accept(amend(external("a", routing.Plugin, "q0", "q1")), shuffled)
	h.equal(h.layout().Generation.Queues, `["q0","q1"]`)
}

func TestDeleteDiscardsOnlyWhatIsOurs(t *testing.T) {
	attached := generation("a", routing.Stream, 1)
	attached.Attached = true
	h, next := withQueue(t, attached), proposal("a", generation("b", routing.Classic, 1))
	next.Spec.Inlets = []string{queue, routing.Stem(queue) + "inlet"}
	h.accept(next, Open{"b"})
	h.expect(ErrNoQueue, Delete{Ref: ref("b")})
	h.accept(Delete{Ref: ref("a")})
	h.equal([]any{h.layout(), h.discarded(), len(h.Discarded[1].Queues)}, `[null,["b","a.inlets"],1]`)
	h.expect(ErrNoQueue, AddGroup{Queue: queue, Group: "g"})
}

func TestFirstSecretCounts(t *testing.T) {
	h := newHistory(t)
	h.accept(Init{}, Init{Secret: []byte("1")}, Init{Secret: []byte("2")})
	h.equal(string(h.Secret), `"1"`)
}

func TestPeersAndFailuresKeepTheLatest(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 1))
	failed := func(fingerprint string, count int) Record {
		return Failed{Queue: queue, Failures: []Failure{{fingerprint, count}}}
	}
	for i := range 100 {
		h.accept(Peer{Address: strconv.Itoa(i)}, failed(strconv.Itoa(i), 1))
	}
	h.accept(Peer{Address: "80"}, failed("80", 2), failed("99", 0))
	h.equal([]any{len(h.Peers), h.Peers[maxPeers-2:]}, `[32,["99","80"]]`)
	h.equal(h.layout().Failures[maxFailures-3:], `[{"fingerprint":"98","count":1},{"fingerprint":"80","count":2}]`)
}

func TestGroupsAndNotesAreLimited(t *testing.T) {
	h := withQueue(t, generation("a", routing.Stream, 1))
	for i := range MaxGroups {
		h.State, _ = h.Apply(AddGroup{Queue: queue, Group: strconv.Itoa(i)})
	}
	h.expect(ErrLimit, AddGroup{Queue: queue, Group: "one more"}, Note{Key: "n", Value: make([]byte, maxNoteBytes)})
	h.accept(AddGroup{Queue: queue, Group: "0"}, Note{Key: "n", Value: []byte{1}})
	h.equal(h.Notes, `{"n":"AQ=="}`)
	h.accept(Note{Key: "n"})
	h.equal(len(h.Notes), "0")
}

func TestStreamThatIsAttachedAgainIsNeverDeleted(t *testing.T) {
	first, again := generation("a", routing.Stream, 1), generation("c", routing.Stream, 1)
	again.Base, again.Attached = first.Base, true
	keeping := func() *history {
		h := withQueue(t, first)
		h.change("a", generation("b", routing.Classic, 1))
		h.accept(readOf("a", "", Drained, 0), Cut{Ref: ref("a")}, readOf("a", "", Emptied, 0), Retire{Ref: ref("a")})
		return h
	}
	h := keeping()
	h.change("b", again)
	h.expect(ErrStale, Release{Ref: ref("a")})

	h = keeping()
	h.accept(proposal("b", again), Release{Ref: ref("a")}, Open{"c"})
	h.equal(h.discarded(), "[]")

	h, other := keeping(), proposal("", again)
	other.Queue = "other"
	h.accept(other, Open{"c"}, Delete{Ref: ref("a")})
	h.equal(h.discarded(), `["b"]`)

	h = keeping()
	h.accept(Release{Ref: ref("a")})
	h.expect(ErrStale, proposal("b", again))
}

func TestNoGroupGetsAheadOfAnOldStream(t *testing.T) {
	for _, to := range []routing.Backend{routing.Stream, routing.Quorum} {
		h := withQueue(t, generation("a", routing.Stream, 1))
		h.accept(AddGroup{Queue: queue, Group: "billing"})
		h.change("a", generation("b", to, 1))
		h.equal(h.layout().Gates("stranger"), "[false]")
		h.accept(readOf("a", "billing", Drained, 0))
		h.equal([]any{h.layout().Gates("billing"), h.layout().Gates("stranger")[0] == (to == routing.Quorum)}, "[[true],true]")
	}
}

// A move may put the real queue's oldest messages into a shard that was drained.
func TestTheRealQueueIsReadOnlyWhenItsShardsAreCutOffAndEmpty(t *testing.T) {
	h := withQueue(t, generation("a", routing.Classic, 1))
	h.change("a", external("p", routing.Plain, queue))
	h.accept(readOf("a", "", Drained, 0), Cut{Ref: ref("a")})
	h.equal(h.layout().Gates(""), "[false]")
	h.accept(readOf("a", "", Emptied, 0))
	h.equal(h.layout().Gates(""), "[true]")
}
