// Command gossipsim measures, by simulation, how pools of several sizes settle after a join and a leave.
package main

import (
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"text/tabwriter"
	"time"
)

const shards = 1024

func main() {
	if err := report(os.Stdout, 10, 100, 1000); err != nil {
		log.Fatal(err)
	}
}

func report(out io.Writer, sizes ...int) error {
	var text strings.Builder
	text.WriteString("members\tevent\tsettles in\tshards moved\tminimum\tgossip bytes\tsubscriptions a shard\n")
	for _, size := range sizes {
		p := newPool(size)
		for _, event := range []struct {
			name string
			run  func(member string) (outcome, error)
		}{{"join", p.join}, {"leave", p.leave}} {
			o, err := event.run("newcomer")
			if err != nil {
				return fmt.Errorf("%s with %d members: %w", event.name, size, err)
			}
			fmt.Fprintf(&text, "%d\t%s\t%v\t%d\t%d\t%d\t%.2f\n", size, event.name, time.Duration(o.rounds)*round,
				o.moved, o.minimum, o.bytes, float64(p.subscriptions())/shards)
		}
	}
	fmt.Fprintf(&text, `
One queue of %d shards, and one consumer on each member. The assignment and the encoded claims are the real code.
The rest is a model. Time passes in rounds of %v, in which each member acts on the claims of the round before.
A changed claim goes to every peer, with %d bytes of headers and encryption. News of a newcomer reaches %d more
members from each that has it, every %v. A reader drains in one round. A leaver first gives up its shards.
Not modelled: lost packets, slow acks, processor time, TCP set-up, and memberlist's own probes, news and syncs.
`, shards, round, messageOverhead, newsFanOut, newsRounds*round)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, text.String()); err != nil {
		return err
	}
	return table.Flush()
}
