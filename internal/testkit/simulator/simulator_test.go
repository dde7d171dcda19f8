package simulator

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
)

const (
	defaultSeeds   = 300
	transcriptTail = 40
)

var (
	seeds      = flag.Uint64("seeds", defaultSeeds, "how many seeds TestChaos runs")
	onlySeed   = flag.Int64("seed", -1, "the one seed that TestChaos runs")
	transcript = flag.Bool("transcript", false, "print all that happened in a failing run")
)

func replay(seed uint64, scenario func(*world)) *world {
	w := newWorld(seed, sound)
	w.tracing = true
	scenario(w)
	return w
}

// check runs a scenario and, if it fails, again for the transcript.
func check(t *testing.T, seed uint64, scenario func(*world)) tally {
	t.Helper()
	w := newWorld(seed, sound)
	if scenario(w); w.violation != nil {
		lines := replay(seed, scenario).transcript
		if !*transcript {
			lines = lines[max(0, len(lines)-transcriptTail):]
		}
		t.Errorf("seed %d broke %q: %s\n%s", seed, w.violation.promise, w.violation.detail, strings.Join(lines, "\n"))
	}
	return w.judge.tally
}

func TestChaos(t *testing.T) {
	t.Parallel()
	if *onlySeed >= 0 {
		check(t, uint64(*onlySeed), chaos)
		return
	}
	count := *seeds
	if testing.Short() {
		count /= 5
	}
	var total tally
	for seed := range count {
		run := check(t, seed, chaos)
		total = tally{total.deliveries + run.deliveries, total.repeats + run.repeats, total.changes + run.changes}
	}
	t.Logf("%d seeds: %+v", count, total)
	if t.Failed() {
		t.Log("replay with: go test ./internal/testkit/simulator -run TestChaos -seed SEED -transcript")
	} else if n := int(count); total.deliveries < 100*n || total.repeats < n || total.changes <= n {
		t.Error("the runs were too quiet to prove much")
	}
}

func TestChangeSurvivesACrashAtEveryStep(t *testing.T) {
	for seed, kind := range append([]reshaping{{}}, reshapings...) {
		t.Run(fmt.Sprintf("%d%s", seed, kind.name), func(t *testing.T) {
			t.Parallel()
			step := 0
			for crashed := true; crashed && !t.Failed(); {
				step, crashed = step+1, false
				check(t, uint64(seed), crashAtStep(kind, step, false, &crashed))
				check(t, uint64(seed), crashAtStep(kind, step, true, &crashed))
			}
			// Propose, declare, open, two writers' switches, a read and the retirement.
			if t.Logf("%d steps", step-1); step <= 7 {
				t.Error("the change did not run")
			}
		})
	}
}

func TestChangeNeedsNoConsumer(t *testing.T) {
	for seed := range uint64(20) {
		check(t, seed, unattended)
	}
}

func TestShardsComeBackAfterALostConnection(t *testing.T) {
	for seed := range uint64(20) {
		check(t, seed, blip)
	}
}

func TestSeedDecidesTheWholeRun(t *testing.T) {
	for seed := range uint64(5) {
		first := replay(seed, chaos).transcript
		if !slices.Equal(first, replay(seed, chaos).transcript) {
			t.Errorf("seed %d ran in two ways", seed)
		}
		if slices.Equal(first, replay(seed+1, chaos).transcript) {
			t.Errorf("seeds %d and %d ran alike", seed, seed+1)
		}
	}
}
