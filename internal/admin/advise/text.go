package advise

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shardproxy/shardproxy/internal/support/display"
)

// maxRows is how many candidates the text shows, beside the chosen one.
const maxRows = 12

// percent rounds down, so that 100% means all.
func percent(share float64) string { return fmt.Sprintf("%g%%", math.Floor(share*1000+1e-9)/10) }

// Print writes the report for a terminal.
func (r *Report) Print(out io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "Messages of %q: %d", r.Queue, r.Messages)
	if l := r.Live; l != nil {
		fmt.Fprintf(&text, " in %.1f s, %.1f a second", l.Seconds, l.PerSecond)
		if l.Backlog != nil {
			fmt.Fprintf(&text, ". Consumers: %d. Backlog: %d", l.Consumers, *l.Backlog)
		}
	}
	text.WriteString(".\n\n")
	r.printCandidates(&text)
	for _, line := range append([]string{r.Reason}, r.Notes...) {
		text.WriteString(display.Text(line) + "\n")
	}
	if r.Policy != "" {
		text.WriteString("\n# The policy, for shardproxy.yaml:\n")
		for line := range strings.SplitSeq(r.Policy, "\n") {
			text.WriteString(display.Text(line) + "\n")
		}
		fmt.Fprintf(&text, "# The sidecar's own account. These commands replace the tags and permissions that it has:\n"+
			"rabbitmqctl set_user_tags %s management\n%s\n", sidecarUser, r.SidecarGrant)
		text.WriteString("# Apps need no new grant.\n")
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func (r *Report) printCandidates(text *strings.Builder) {
	if len(r.Candidates) == 0 {
		return
	}
	table, hidden := tabwriter.NewWriter(text, 0, 0, 2, ' ', 0), 0
	_, _ = fmt.Fprintf(table, "KEY\tPRESENT\tDISTINCT\tHOTTEST\tON %d SHARDS\tAT MOST\tHOTTEST VALUE\n", r.Shards)
	for i, c := range r.Candidates {
		if i >= maxRows && !slices.Equal(c.Key, r.Key) {
			hidden++
			continue
		}
		value := fmt.Sprintf("%q", c.Hottest)
		if c.Unique {
			value = "(values do not repeat)"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%.1fx\t%.1fx\t%s\n",
			display.Text(strings.Join(c.Key, ",")), percent(c.Present), c.Distinct, percent(c.HottestShare), c.SpeedUp, c.MaxSpeedUp, value)
	}
	// A strings.Builder takes every write.
	_ = table.Flush()
	if hidden > 0 {
		fmt.Fprintf(text, "and %d more, which --json lists\n", hidden)
	}
	text.WriteString("\n")
}
