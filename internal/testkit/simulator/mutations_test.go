package simulator

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const (
	moduleRoot = "../../.."
	// mutationSeeds is far more than any mutation needs, since a change to the model shuffles the runs.
	mutationSeeds = 1000
)

// mutation is a fault in the product's source, with the test and the promise that must show it.
type mutation struct {
	name, test string
	breaks     promise
	// The text must occur once in the file.
	file, text, replacement string
}

// Every run tries the first mutation, so that should be one that an early seed shows.
var mutations = []mutation{
	{"finish a swap without a seal", "TestSwapUnderFaults", noLoss,
		"internal/reconcile/swap.go", "return []Action{Append{sealOf(l, swap)}}", "return []Action{ProveEmpty{swap}}"},
	{"finish a swap with readers left", "TestSwapUnderFaults", noLoss,
		"internal/reconcile/swap.go", "case counted.Consumers > 0:\n\t\treturn nil", "case counted.Consumers > 0:\n\t\treturn []Action{ProveEmpty{swap}}"},
	{"finish a swap while a stopping forwarder holds messages", "TestSwapUnderFaults", noLoss,
		"internal/reconcile/swap.go", "s.fenced = s.fenced || seen.Fenced", ""},
	{"finish a swap without moving the bindings", "TestSwapUnderFaults", noLoss,
		"internal/reconcile/swap.go", "if s.moved != swap.ID {", "if false {"},
	{"never unseal", "TestSwapUnderFaults", swapsFinish,
		"internal/reconcile/swap.go", "case counted.Messages > 0 && swap.Sealed:", "case false:"},
	{"forward the new inlet before the old is empty", "TestSwapUnderFaults", inOrder,
		"internal/layout/shards.go", "queues = l.Swap.forwarded()", "queues = plus(l.Swap.forwarded(), l.Swap.To)"},

	{"switch with unconfirmed publishes", "TestChaos", inOrder,
		"internal/reconcile/change.go", "!v.Unconfirmed && ", ""},
	{"open the gates at once", "TestChaos", inOrder,
		"internal/reconcile/reading.go", "current.Open = l.Gates(group.Name)", ""},
	{"open a gate for the wrong old shard", "TestChaos", inOrder,
		"internal/layout/layout.go", "rounds[shard] < needed", "rounds[0] < needed"},
	{"never open the first shard", "TestChaos", coverage,
		"internal/reconcile/reading.go", "current.Open = l.Gates(group.Name)", "current.Open = append([]bool{false}, l.Gates(group.Name)[1:]...)"},
	{"read to the end before all writers have switched", "TestChaos", inOrder,
		"internal/layout/layout.go", "case len(o.Writers) > 0:", "case false:"},
	{"retire without the second round", "TestLatePublishesAreFenced", noLoss,
		"internal/layout/layout.go", "o.Reached(Emptied) || o.Generation.Traits().External && o.Reached(Drained)", "o.Reached(Drained)"},
	{"take an empty count for the end of a queue", "TestChaos", oneHolder,
		"internal/reconcile/change.go", "backlog.Messages == 0 && counted.Source.Streamed(),", "backlog.Messages == 0,"},
	{"wait for dead writers", "TestLatePublishesAreFenced", changesFinish,
		"internal/reconcile/writers.go", "if len(dead) == 0 {", "if true {"},
	{"wait for a leaked life queue", "TestLatePublishesAreFenced", changesFinish,
		"internal/reconcile/writers.go", "if !known {", "if true || !known {"},
	{"drop a writer without closing the old shards", "TestLatePublishesAreFenced", inOrder,
		"internal/reconcile/writers.go", "len(old.Writers) > 0 &&", "false &&"},
	{"confirm what came late", "TestLatePublishesAreFenced", inOrder,
		"internal/layout/writers.go", "old != nil && Includes(old.Writers, member)", "old != nil"},
	{"wait for a consumer to find the ends", "TestChangeNeedsNoConsumer", changesFinish,
		"internal/reconcile/change.go", "if len(unproved.Shards) > 0 {", "if false {"},
	{"wait for a consumer to unshard", "TestChangeNeedsNoConsumer", changesFinish,
		"internal/reconcile/change.go", "if l.Unsharding() && !v.Attended() {", "if false {"},
	{"leave the backlog out of the first layout", "TestChaos", inOrder,
		"internal/reconcile/first.go", "case p.Before == nil:", "case false:"},
	{"open a change during another", "TestChaos", oneChange,
		"internal/layout/state.go", "case current.Swap != nil, current.Old != nil && (", "case false && ("},
	{"read a superseded generation before the backlog", "TestSupersedingUnderFaults", inOrder,
		"internal/layout/layout.go", "if old.Forced {", "if old.Forced || g.ID != l.Generation.ID {"},
	{"wait only for the superseded generation", "TestSupersedingUnderFaults", inOrder,
		"internal/layout/layout.go", "if old.Forced {", "if old.Forced || old != l.Previous() && g.ID == l.Generation.ID {"},
	{"leave newer messages ahead in the real queue", "TestChangeNeedsNoConsumer", inOrder,
		"internal/reconcile/move.go", "case realQueue.Messages == 0,", "case true,"},
	{"put them behind the oldest generation only", "TestChangeNeedsNoConsumer", inOrder,
		"internal/reconcile/move.go", "EmptyRealQueue{&l.Previous().Generation}", "EmptyRealQueue{&l.Old.Generation}"},

	{"take over beside consumers that bypass the sidecars", "TestTakeOverFollowsBypassingConsumers", takeOver,
		"internal/reconcile/takeover.go", " && bypassing <= 0", ""},
	{"never give way to those consumers", "TestTakeOverFollowsBypassingConsumers", takeOver,
		"internal/reconcile/takeover.go", "case !sure || v.Blocked:", "case true, sure:"},
	{"take the forwarder for one of them", "TestChaos", takeOver,
		"internal/reconcile/takeover.go", "max(0, counted.Consumers-1)", "counted.Consumers"},

	{"hand over without waiting for acks", "TestChaos", noRepeat,
		"consumerpool/handover.go", "case sub.drained(now):", "case true:"},
	{"skip the search for the end", "TestChaos", inOrder,
		"consumerpool/end.go", "sub.reader.FindEnd()", "sub.ReachedEnd()"},
	{"ack on receipt", "TestChaos", noLoss,
		"consumerpool/subscription.go", "s.noteExpiry(m)", "s.reader.Ack([]uint64{m.ID})"},
	{"close without flushing acks", "TestChaos", noRepeat,
		"consumerpool/subscription.go", "if len(s.acks) > 0 {", "if len(s.acks) > 0 && s.flowing() {"},
	{"forget what apps saw", "TestChaos", flagged,
		"consumerpool/subscription.go", "s.reader.Close(s.firstUnseen)", "s.reader.Close(0)"},
	{"ignore keys", "TestChaos", oneHolder,
		"consumerpool/dispatcher.go", "l := d.lanes[key]", "var l *lane"},
	{"ignore the prefetch", "TestChaos", prefetch,
		"consumerpool/dispatcher.go", "c.unacked < c.Prefetch", "c.unacked <= c.Prefetch"},
	{"dispatch after a lost connection", "TestChaos", nothingStale,
		"consumerpool/group.go", "subscription != checked && !subscription.reader.Fresh()", "subscription != checked && false"},
	{"dispatch without asking who has borrowed", "TestLendingUnderFaults", oneHolder,
		"consumerpool/loan_audit.go", "if len(stated) < found.Registered {", "if false {"},
	{"ignore the keys that a borrower states", "TestLendingUnderFaults", oneHolder,
		"consumerpool/loan_audit.go", "\tfor _, key := range keys {", "\tkeys = nil\n\tfor _, key := range keys {"},
	{"take loans back when the link is cut", "TestLendingUnderFaults", oneHolder,
		"consumerpool/loan_audit.go", "return checked && !present", "return checked || present"},
	{"leave the broker while an app holds a loan", "TestLendingUnderFaults", oneHolder,
		"consumerpool/loan_borrow.go", "if len(r.Kept) == 0 {", "if true {"},
	{"take the loans that a reset gave back", "TestLendingUnderFaults", noRepeat,
		"consumerpool/loan_borrow.go", "if grant.Heard >= b.resetAt {", "if true {"},
	{"leave the acks out of a statement", "TestLendingUnderFaults", flagged,
		"consumerpool/loan_borrow.go", "r.Results = append(r.Results, result.Result)", "_ = result"},
	{"deliver loans with no registration", "TestLendingUnderFaults", nothingStale,
		"consumerpool/loan_seek.go", " && b.lender.Fresh()", ""},
	{"never take back a dead borrower's loans", "TestLendingUnderFaults", coverage,
		"consumerpool/loan_audit.go", "b.dropped(now)", ""},
	{"read a side queue before what is ahead of it", "TestSideQueuesUnderFaults", oneHolder,
		"consumerpool/aside.go", "if a.ahead > 0 || s.expects(a) ||", "if s.expects(a) ||"},
	{"open a side queue before the returns have come", "TestSideQueuesUnderFaults", inOrder,
		"consumerpool/aside.go", "if !s.expects(a) {", "if true {"},
	{"ack what is set aside without its confirm", "TestSideQueuesUnderFaults", noLoss,
		"consumerpool/aside.go", "case i < confirmed:", "case true:"},
	{"let a key go on when its side queue is sealed", "TestSideQueuesUnderFaults", inOrder,
		"internal/reconcile/sides_reading.go", "return !side.InUse() || shards", "return !side.InUse() || side.Stage >= layout.SideSealed || shards"},
	{"read a key's second side queue beside its first", "TestSideQueuesUnderFaults", inOrder,
		"internal/reconcile/sides_reading.go", "d.Open[0] = d.IsNext && ", "d.Open[0] = "},
	{"change the key past a side queue", "TestSideQueuesUnderFaults", inOrder,
		"internal/reconcile/sides_reading.go", "clear(d.Open)", ""},
	{"move a shard past its side queue", "TestSideQueuesAreMovedInOrder", inOrder,
		"internal/reconcile/move.go", "due = side.ID()", "_ = side"},
	{"wait for a stuck key in a layout change", "TestStuckKeyHoldsUpNoOther", othersFlow,
		"consumerpool/aside_choice.go", "s.setLastKeysAside(int(s.shard.Settled-last.shardSettled), now)", ""},
	{"wait for a stuck key in a take-over", "TestStuckKeyPutsOffATakeOver", othersFlow,
		"consumerpool/end.go", "sub.giveUpStalledEnd(now)", ""},
	{"ignore the number of consumers", "TestChaos", balance,
		"consumerpool/shardset.go", "Consumers: set.group.weight()", "Consumers: min(1, set.group.weight())"},
	{"restart every reader when one shard moves", "TestChaos", noPause,
		"consumerpool/shardset.go", "shard.assignment = assignment", "if shard.isOwner() && assignment.Owner != shard.assignment.Owner { for _, s := range set.Shards { s.Restart() } }; shard.assignment = assignment"},
}

// apply returns the file's absolute path and its mutated source.
func (m *mutation) apply(t *testing.T) (path, source string) {
	t.Helper()
	path, err := filepath.Abs(filepath.Join(moduleRoot, m.file))
	if err != nil {
		t.Fatal(err)
	}
	original, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	found := strings.Count(string(original), m.text)
	if found != 1 {
		t.Fatalf("%s must have the text %q once, and has it %d times: update the mutation %q", m.file, m.text, found, m.name)
	}
	return path, strings.Replace(string(original), m.text, m.replacement, 1)
}

// overlay writes the file with which the go command builds the mutated product.
func overlay(t *testing.T, path, source string) string {
	t.Helper()
	dir := t.TempDir()
	mutated, listing := filepath.Join(dir, "mutated.go"), filepath.Join(dir, "overlay.json")
	replacements, _ := json.Marshal(map[string]any{"Replace": map[string]string{path: mutated}})
	err := errors.Join(os.WriteFile(mutated, []byte(source), 0o600), os.WriteFile(listing, replacements, 0o600))
	if err != nil {
		t.Fatal(err)
	}
	return listing
}

// raceFlag matches this test's own build, so that the packages without a mutation are already compiled.
func raceFlag() string {
	info, _ := debug.ReadBuildInfo()
	return fmt.Sprint("-race=", info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}))
}

func TestMutationsAreCaught(t *testing.T) {
	t.Parallel()
	for i, m := range mutations {
		t.Run(m.name, func(t *testing.T) {
			path, source := m.apply(t)
			if i > 0 && !long || testing.Short() {
				t.Skip("each mutation is a build of its own; run make mutations")
			}
			output, err := exec.CommandContext(t.Context(), "go", "test", raceFlag(), "-vet=off", "-overlay", overlay(t, path, source),
				"-run", "^"+m.test+"$", ".", fmt.Sprint("-seeds=", mutationSeeds), "-promise="+string(m.breaks)).CombinedOutput()
			for line := range strings.Lines(string(output)) {
				if err != nil && strings.Contains(line, fmt.Sprintf("broke %q", m.breaks)) {
					t.Log(strings.TrimSpace(line))
					return
				}
			}
			t.Errorf("no seed of %s broke %q (go test: %v)\n%s", m.test, m.breaks, err, output)
		})
	}
}
