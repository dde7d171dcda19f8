package simulator

import (
	"flag"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const transcriptTail = 40

var (
	long       = os.Getenv("TEST_LONG") == "1"
	seeds      = flag.Uint64("seeds", 0, "how many seeds each scenario runs, in place of its own number")
	firstSeed  = flag.Uint64("first", 0, "the seed with which each scenario begins")
	onlySeed   = flag.Int64("seed", -1, "the one seed to run")
	transcript = flag.Bool("transcript", false, "print all that happened in a failing run")
	onlyBroken = flag.String("promise", "", "the one promise whose violation fails a run")
)

// A run keeps little and makes much garbage, so the default would spend a third of the time on collecting it.
func TestMain(m *testing.M) {
	debug.SetGCPercent(2000)
	m.Run()
}

// check runs a scenario and, if it fails, again for the transcript.
func check(t *testing.T, seed uint64, scenario func(*world)) *world {
	t.Helper()
	w := simulate(seed, false, scenario)
	if w.violation == nil || *onlyBroken != "" && string(w.violation.promise) != *onlyBroken {
		return w
	}
	lines := simulate(seed, true, scenario).transcript
	if !*transcript {
		lines = lines[max(0, len(lines)-transcriptTail):]
	}
	t.Fatalf("seed %d broke %q: %s\n%s\nreplay with: go test ./internal/testkit/simulator -run '%s$' -seed %d -transcript",
		seed, w.violation.promise, w.violation.detail, strings.Join(lines, "\n"), t.Name(), seed)
	return nil
}

// search checks a scenario under many seeds, which together must go through all that is expected.
func search(t *testing.T, count uint64, scenario func(*world), expected ...string) {
	t.Helper()
	t.Parallel()
	switch {
	case *onlySeed >= 0:
		check(t, uint64(*onlySeed), scenario)
		return
	case *seeds > 0:
		count = *seeds
	case long:
		count *= 20
	}
	total := map[string]int{}
	for seed := range count {
		for what, n := range check(t, *firstSeed+seed, scenario).judge.tally {
			total[what] += n
		}
	}
	t.Logf("%d seeds: %v", count, total)
	for _, what := range expected {
		if total[what] == 0 {
			t.Errorf("the runs had no %s, so they prove too little", what)
		}
	}
}

func TestSeedDecidesTheWholeRun(t *testing.T) {
	t.Parallel()
	var previous []string
	for seed := range uint64(3) {
		first := simulate(seed, true, chaos).transcript
		if !slices.Equal(first, simulate(seed, true, chaos).transcript) {
			t.Errorf("seed %d ran in two ways", seed)
		}
		if slices.Equal(first, previous) {
			t.Errorf("seeds %d and %d ran alike", seed-1, seed)
		}
		previous = first
	}
}
