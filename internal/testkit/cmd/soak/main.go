// Command soak keeps traffic flowing through seeded faults, and checks the
// promises. docs/testing.md explains it.
package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/soak"
)

// faultTime is about what a fault adds to a run, and so sets the rate of messages.
const faultTime = 3500 * time.Millisecond

func main() {
	seed := flag.Uint64("seed", uint64(rand.Uint32()), "picks the faults and their timing")
	faults := flag.Int("faults", 200, "the least number of faults")
	messages := flag.Int("messages", 1_000_000, "the least number of confirmed messages")
	keep := flag.Bool("keep", false, "save the logs even if the run passes")
	upgrade := flag.Bool("upgrade", true, "start on the first release, which is built from the repository's history")
	backlog := flag.Int("stuck", soak.StuckBacklog, "how many messages of 1 KiB wait behind a stuck one")
	memory := flag.String("memory", "", "the sidecars' memory setting, such as 4MiB for a stuck backlog that does not fit")
	kinds := soak.Kinds()
	flag.Func("kinds", fmt.Sprintf("only these faults, with commas between: some of %v", kinds), func(list string) error {
		kinds = nil
		for name := range strings.SplitSeq(list, ",") {
			if kinds = append(kinds, soak.Kind(name)); !slices.Contains(soak.Kinds(), soak.Kind(name)) {
				return fmt.Errorf("no fault is called %q", name)
			}
		}
		return nil
	})
	if flag.Parse(); *faults < 1 || *messages < 1 || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	fmt.Printf("seed %d\n", *seed)
	began := time.Now()
	code := rig.Run(func(t rig.T) {
		release := ""
		if *upgrade {
			release = rig.BuildRelease(t)
		}
		cluster := soak.StartCluster(t)
		fmt.Printf("RabbitMQ %s\n", cluster.Nodes[0].Version())
		printSummary(soak.Run(t, cluster, soak.Options{
			Rounds: soak.Plan(*seed, *faults, kinds), Messages: *messages, Progress: os.Stdout, KeepLogs: *keep,
			Release: release, StuckBacklog: *backlog, Memory: *memory,
			PerSecond: int(float64(*messages)/(float64(*faults)*faultTime.Seconds())) + 1,
		}))
	})
	verdict := "passed"
	if code != 0 {
		verdict = "FAILED"
	}
	fmt.Printf("seed %d %s after %s\n", *seed, verdict, time.Since(began).Round(time.Second))
	os.Exit(code)
}

func printSummary(s soak.Summary) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	total := 0
	fmt.Fprintln(table, "\nfault\ttimes")
	for _, kind := range soak.Kinds() {
		fmt.Fprintf(table, "%s\t%d\n", kind, s.Faults[kind])
		total += s.Faults[kind]
	}
	fmt.Fprintf(table, "all\t%d\n\nqueue\tsent\tconfirmed\tnacked\tmissing\trepeats\trejected\tlent\tcounted late\n", total)
	for _, q := range s.Queues {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\n", q.Name, q.Sent, q.Confirmed, q.Nacked, q.Missing, q.Repeats, q.Rejected, q.Lent, q.Late)
	}
	if n := len(s.Recoveries); n > 0 {
		fmt.Fprintf(table, "\nfrom healing to coverage, over %d rounds: median %s, longest %s\n",
			n, s.Recoveries[n/2].Round(time.Millisecond), s.Recoveries[n-1].Round(time.Millisecond))
	}
	_ = table.Flush()
}
