package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/display"
	"github.com/shardproxy/shardproxy/routing"
)

// routeReport is the output of route --json.
type routeReport struct {
	VHost    string        `json:"vhost"`
	Name     string        `json:"name"`
	Kind     routing.Kind  `json:"kind"`
	Sharded  bool          `json:"sharded"`
	Layout   *routeLayout  `json:"layout,omitempty"`
	Keys     []routeKey    `json:"keys,omitempty"`
	Policies []routePolicy `json:"policies"`
}

type routeLayout struct {
	Backend routing.Backend `json:"backend,omitempty"`
	Shards  int             `json:"shards"`
	Weights []int           `json:"weights,omitempty"`
	Key     routing.Key     `json:"key"`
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
	var vhost, kind string
	var asJSON bool
	kinds := []string{string(routing.KindQueue), string(routing.KindExchange)}
	cmd := &cobra.Command{
		Use:   "route NAME [KEY...]",
		Short: "Say which policy a name gets, and which shard a key",
		Long: `Say which policy applies to a queue or an exchange, why each other policy does not, and
on which shard each key lands. It also checks the settings, and needs no broker.`,
		Example: `  shardproxy route orders 1042 1043 --config shardproxy.yaml
  shardproxy route sharding_exchange --vhost /mirror --config shardproxy.yaml
  shardproxy route orders 1042 --queue orders --key header:order-id --shards 8 --json`,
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
			if vhost == "" && len(cfg.Brokers) > 0 {
				vhost = cfg.Brokers[0].VHost
			}
			report := explainRoute(cfg.Policies, cmp.Or(vhost, "/"), routing.Kind(kind), args[0], args[1:])
			if asJSON {
				return printJSON(cmd.OutOrStdout(), report)
			}
			return report.print(cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&vhost, "vhost", "", "`VHOST` in which to look the name up (default: that of the broker's URL, else /)")
	cmd.Flags().StringVar(&kind, "kind", "", "`KIND` of the name: queue or exchange (default: whichever has a policy)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("kind", cobra.FixedCompletions(kinds, cobra.ShellCompDirectiveNoFileComp)))
	shown := []string{"config", "broker", "queue", "exchange", "key", "shards", "weights", "policies"}
	addSettings(cmd, func(flag config.Flag) bool { return slices.Contains(shown, flag.Name) })
	return cmd
}

func explainRoute(policies routing.Policies, vhost string, kind routing.Kind, name string, keys []string) routeReport {
	if kind == "" && policies.Match(vhost, routing.KindExchange, name) != nil {
		kind = routing.KindExchange
	}
	report := routeReport{VHost: vhost, Name: name, Kind: cmp.Or(kind, routing.KindQueue), Policies: []routePolicy{}}
	for i, verdict := range policies.Explain(vhost, report.Kind, name) {
		p := &policies[i]
		report.Policies = append(report.Policies, routePolicy{p.Kind, p.Pattern.String(), p.VHost, p.Priority, verdict.Outcome, verdict.Reason})
		if verdict.Outcome == routing.Chosen {
			report.place(&routing.Generation{Backend: p.Backend, Shards: p.Shards, Weights: p.Weights, Key: p.Key}, p.Order, keys)
		}
	}
	return report
}

// place reports where the keys land in a generation.
func (r *routeReport) place(g *routing.Generation, order routing.Order, keys []string) {
	r.Sharded, r.Layout = true, &routeLayout{g.Backend, g.Shards, g.Weights, g.Key, order}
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
	if r.Sharded {
		fmt.Fprintf(&text, "%s %q in vhost %q is sharded: %s\n", r.Kind, r.Name, r.VHost, r.Layout)
	} else {
		fmt.Fprintf(&text, "%q in vhost %q gets no policy, so it is relayed untouched\n", r.Name, r.VHost)
	}
	for _, key := range r.Keys {
		if key.Shard == nil {
			text.WriteString("  an empty key is spread over all shards, in no order\n")
		} else {
			fmt.Fprintf(&text, "  key %q lands on shard %d\n", key.Key, *key.Shard)
		}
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
	text := fmt.Sprintf("%d shards by %s, order %s, backend %s", l.Shards, display.Text(l.Key.String()), l.Order, cmp.Or(l.Backend, "as declared"))
	if len(l.Weights) > 0 {
		text += fmt.Sprint(", weights ", l.Weights)
	}
	return text
}
