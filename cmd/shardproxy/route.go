package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	sourcePolicy = "policy"
	sourceLog    = "control-log"
	// routeTimeout is how long route waits for the broker before it does without.
	routeTimeout = 10 * time.Second
)

// routeReport is the output of route --json.
type routeReport struct {
	VHost   string       `json:"vhost"`
	Name    string       `json:"name"`
	Kind    routing.Kind `json:"kind"`
	Sharded bool         `json:"sharded"`
	// Source says where Layout is from.
	Source string       `json:"source,omitempty"`
	Layout *routeLayout `json:"layout,omitempty"`
	// LogError says why the broker's control log could not be asked.
	LogError string        `json:"log_error,omitempty"`
	Keys     []routeKey    `json:"keys,omitempty"`
	Samples  []routeSample `json:"samples,omitempty"`
	Policies []routePolicy `json:"policies"`

	// generation is the one that Layout describes.
	generation *routing.Generation
}

type routeLayout struct {
	Backend routing.Backend `json:"backend,omitempty"`
	Shards  int             `json:"shards"`
	Weights []int           `json:"weights,omitempty"`
	Key     []string        `json:"key"`
	Order   routing.Order   `json:"order"`
}

type routeKey struct {
	Key string `json:"key"`
	// Shard is null for the empty key, which counts as none.
	Shard *int `json:"shard"`
}

type routePolicy struct {
	Kind     routing.Kind    `json:"kind"`
	Pattern  string          `json:"pattern"`
	VHost    string          `json:"vhost,omitempty"`
	Priority int             `json:"priority"`
	Outcome  routing.Outcome `json:"outcome"`
	Reason   string          `json:"reason"`
}

func newRouteCommand() *cobra.Command {
	var vhost, kind, sample string
	var asJSON, offline bool
	kinds := []string{string(routing.KindQueue), string(routing.KindExchange)}
	cmd := &cobra.Command{
		Use:   "route NAME [KEY...]",
		Short: "Say which policy a name gets, and which shard a key",
		Long: `Say which policy applies to a queue or an exchange, why each other policy does not, and
on which shard each key lands. With --sample, show the key that each source finds in a message.
It also checks the settings, and needs no broker. With one,
it shows the layout in the control log, which rules over the policies; it changes nothing there.`,
		Example: `  shardproxy route orders 1042 1043 --config shardproxy.yaml
  shardproxy route sharding_exchange --vhost /mirror --config shardproxy.yaml
  shardproxy route orders 1042 --queue orders --key header:order-id --shards 8 --json
  shardproxy route orders --queue orders --key routing-key:2 --sample '{"routing_key": "order.1042.paid"}'`,
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if kind != "" && !slices.Contains(kinds, kind) {
				return usageErrorf("--kind is queue or exchange, not %q", kind)
			}
			cfg, err := loadOfflineConfig(cmd)
			if err != nil {
				return err
			}
			var samples []wire.Message
			if sample != "" {
				samples, _, err = readSamples(cmd, sample, maxRouteSamples)
			}
			if err != nil {
				return err
			}
			if vhost == "" && len(cfg.Brokers) > 0 {
				vhost = cfg.Brokers[0].VHost
			}
			vhost = cmp.Or(vhost, "/")
			var logged *layout.Layout
			if len(cfg.Brokers) > 0 && !offline {
				logged, err = loggedLayout(cmd, vhost, args[0])
			}
			report := explainRoute(cfg.Policies, logged, vhost, routing.Kind(kind), args[0], args[1:])
			if err != nil {
				report.LogError = err.Error()
			}
			report.placeSamples(samples)
			if asJSON {
				return printJSON(cmd.OutOrStdout(), report)
			}
			return report.print(cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&vhost, "vhost", "", "`VHOST` in which to look the name up (default: that of the broker's URL, else /)")
	cmd.Flags().StringVar(&kind, "kind", "", "`KIND` of the name: queue or exchange (default: whichever has a policy)")
	cmd.Flags().StringVar(&sample, "sample", "", sampleHelp)
	cmd.Flags().BoolVar(&offline, "offline", false, "go by the policies alone, even when a broker is set")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("kind", cobra.FixedCompletions(kinds, cobra.ShellCompDirectiveNoFileComp)))
	shown := []string{"config", "broker", "queue", "exchange", "key", "shards", "weights", "policies"}
	addSettings(cmd, func(flag config.Flag) bool { return slices.Contains(shown, flag.Name) })
	return cmd
}

// loggedLayout returns nil when the control log has no layout of that name.
func loggedLayout(cmd *cobra.Command, vhost, name string) (*layout.Layout, error) {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), routeTimeout)
	defer cancel()
	state, err := peekState(ctx, cfg, vhost)
	if err != nil {
		return nil, err
	}
	return state.Layouts[name], nil
}

func explainRoute(policies routing.Policies, logged *layout.Layout, vhost string, kind routing.Kind, name string, keys []string) routeReport {
	if kind == "" && logged != nil {
		kind = logged.Kind
	} else if kind == "" && policies.Match(vhost, routing.KindExchange, name) != nil {
		kind = routing.KindExchange
	}
	report := routeReport{VHost: vhost, Name: name, Kind: cmp.Or(kind, routing.KindQueue), Policies: []routePolicy{}}
	for i, verdict := range policies.Explain(vhost, report.Kind, name) {
		p := &policies[i]
		report.Policies = append(report.Policies, routePolicy{p.Kind, p.Pattern.String(), p.VHost, p.Priority, verdict.Outcome, verdict.Reason})
		if verdict.Outcome == routing.Chosen {
			report.place(sourcePolicy, &routing.Generation{Backend: p.Backend, Shards: p.Shards, Weights: p.Weights, Key: p.Key}, p.Order, keys)
		}
	}
	if logged != nil && logged.Kind == kind {
		report.place(sourceLog, &logged.Generation, logged.Order, keys)
	}
	return report
}

// place reports where the keys land in a generation.
func (r *routeReport) place(source string, g *routing.Generation, order routing.Order, keys []string) {
	r.Source, r.Layout, r.Keys = source, &routeLayout{g.Backend, g.Shards, g.Weights, g.Key.Strings(), order}, nil
	r.generation = g
	// The sharding plugin places keys by a hash of its own.
	r.Sharded = !g.Traits().RealQueue
	if g.Traits().External {
		return
	}
	r.Keys = make([]routeKey, len(keys))
	placement := g.Placement()
	for i, key := range keys {
		r.Keys[i].Key = key
		if key != "" {
			r.Keys[i].Shard = new(placement.Shard(key))
		}
	}
}

func (r *routeReport) print(out io.Writer) error {
	var text strings.Builder
	switch {
	case r.Sharded:
		fmt.Fprintf(&text, "%s %q in vhost %q is sharded: %s\n", r.Kind, r.Name, r.VHost, r.Layout)
	case r.Source == sourceLog:
		fmt.Fprintf(&text, "%q in vhost %q was unsharded, so it is one ordinary queue\n", r.Name, r.VHost)
	default:
		fmt.Fprintf(&text, "%q in vhost %q gets no policy, so it is relayed untouched\n", r.Name, r.VHost)
	}
	if r.Source == sourceLog {
		text.WriteString("  this is the layout in the control log, which rules over the policies\n")
	} else if r.LogError != "" {
		fmt.Fprintf(&text, "  this goes by the policies alone, as the control log could not be read: %s\n", display.Text(r.LogError))
	}
	for _, key := range r.Keys {
		if key.Shard == nil {
			text.WriteString("  an empty key is spread over all shards, in no order\n")
		} else {
			fmt.Fprintf(&text, "  key %q lands on shard %d\n", key.Key, *key.Shard)
		}
	}
	for i, sample := range r.Samples {
		sample.print(&text, i+1)
	}
	if len(r.Policies) == 0 {
		text.WriteString("\nNo policies are set; give --config, --policies, --queue or --exchange.\n")
	} else {
		text.WriteString("\nPOLICY\tKIND\tPATTERN\tVHOST\tPRIORITY\tVERDICT\n")
	}
	for i, p := range r.Policies {
		fmt.Fprintf(&text, "%d\t%s\t%s\t%s\t%d\t%s\n", i+1, p.Kind, display.Text(p.Pattern), display.Text(cmp.Or(p.VHost, "(all)")), p.Priority, p.Reason)
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, text.String()); err != nil {
		return err
	}
	return table.Flush()
}

func (l *routeLayout) String() string {
	text := fmt.Sprintf("%d shards by %s, order %s, backend %s", l.Shards, display.Text(strings.Join(l.Key, ",")), l.Order, cmp.Or(l.Backend, "as declared"))
	if len(l.Weights) > 0 {
		text += fmt.Sprint(", weights ", l.Weights)
	}
	return text
}
