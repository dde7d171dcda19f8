package main

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shardproxy/shardproxy/internal/admin/migration"
	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

func newReshardCommand() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "reshard NAME",
		Short: "Change a queue's shard count, weights, key or order while apps run",
		Long: `Move a sharded queue to new shards. For each key, the old backlog is delivered first.

What no flag names stays as it is. With no flag at all, the broker's policies for the name
are read again, and the queue moves only if they differ from what its shards have.
If the command is interrupted the sidecars finish the change; run it again to follow them.`,
		Example: `  shardproxy reshard orders --broker amqp://user:pass@rabbit:5672/ --shards 12 --dry-run
  shardproxy reshard orders --config shardproxy.yaml --key json:order.no --finer
  shardproxy reshard orders --config shardproxy.yaml --force`,
		RunE: func(cmd *cobra.Command, args []string) error { return flags.run(cmd, args[0]) },
	}
	flags.addShape(cmd)
	flags.add(cmd)
	return cmd
}

// shapeFlags are the policy settings that a layout change can set. Only a flag
// counts: a sidecar's file and variables say what the first layout was.
var shapeFlags = map[string]string{
	"shards":         "new `NUMBER` of shards",
	"weights":        "each shard's share of the keys, as `N,N,...`; not for streams",
	"key":            "`SOURCE` of the new key: " + routing.KeySourceForms + "; A+B joins two, A=~REGEXP takes a group; of several, the first present",
	"prefetch":       "`NUMBER` of messages that each shard's reader holds",
	"max-deliveries": "dead-letter a message after this `NUMBER` of deliveries",
	"order":          "new `ORDER`: key, strict or none",
	"retry-delay":    "hold a requeued message back for this `INTERVAL`, doubled with each try",
	"stream-name":    "streams: `NAME` of the super stream to make or attach to",
	"max-age":        "streams: keep messages for this `INTERVAL`",
	"max-bytes":      "streams: keep at most this `SIZE` in each partition",
}

// changeFlags is the command line of reshard, migrate, unshard and cancel.
type changeFlags struct {
	request        migration.Request
	dryRun, asJSON bool
}

func (f *changeFlags) addShape(cmd *cobra.Command) {
	for name, help := range shapeFlags {
		cmd.Flags().StringArray(name, nil, help)
	}
	cmd.Flags().BoolVar(&f.request.Finer, "finer", false,
		"promise that messages with the same new key always have the same old key, so the backlog is dispatched by the new one at once")
}

func (f *changeFlags) add(cmd *cobra.Command) {
	cmd.Args, cmd.ValidArgsFunction = cobra.ExactArgs(1), cobra.NoFileCompletions
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "print the plan and change nothing")
	cmd.Flags().BoolVar(&f.asJSON, "json", false, "print the plan as JSON; progress then goes to standard error")
	if !f.request.Cancel {
		cmd.Flags().BoolVar(&f.request.Supersede, "supersede", false, "replace a change that is under way, in order")
		cmd.Flags().BoolVar(&f.request.Force, "force", false, "deliver from the new shards without waiting for the old backlog, which gives up order")
	}
	cmd.Flags().String("admin", "", "`HOST:PORT` of a sidecar's admin server, to show what the sidecars and their apps hold")
	addConfigFlags(cmd, "admin-password", "admin-password-file")
}

// readShape parses the flags as a policy, so that they mean what they mean to `run`.
func (f *changeFlags) readShape(cmd *cobra.Command) error {
	policy := pflag.NewFlagSet("policy", pflag.ContinueOnError)
	config.AddFlags(policy)
	args := []string{"--exchange=any"}
	for name := range shapeFlags {
		// A command without the flag has no values for it.
		values, _ := cmd.Flags().GetStringArray(name)
		for _, value := range values {
			args = append(args, "--"+name+"="+value)
		}
	}
	if err := policy.Parse(args); err != nil {
		return err
	}
	parsed, err := config.Load(config.Sources{Flags: policy, Offline: true})
	if err != nil {
		return err
	}
	p, r := parsed.Policies[0], &f.request
	r.Weights, r.Prefetch, r.Dispatch.MaxDeliveries = p.Weights, p.Prefetch, p.MaxDeliveries
	r.StreamName, r.MaxAge, r.MaxBytes = p.StreamName, p.Stream.MaxAge, p.Stream.MaxBytes
	if slices.ContainsFunc([]string{"shards", "weights"}, policy.Changed) {
		r.Shards = p.Shards
	}
	if policy.Changed("key") {
		r.Key = p.Key
	}
	if policy.Changed("order") {
		r.Dispatch.Order = p.Order
	}
	if policy.Changed("retry-delay") {
		r.Dispatch.RetryDelay = &p.RetryDelay
	}
	return nil
}

func (f *changeFlags) run(cmd *cobra.Command, name string) error {
	if err := f.readShape(cmd); err != nil {
		return err
	}
	return withQueue(cmd, name, func(s *session) error {
		out := cmd.OutOrStdout()
		m := &migration.Migrator{VHost: s.vhost, Queue: s.queue, Management: management.New(s.config).IfReachable(cmd.Context()), Out: out}
		if admin, _ := cmd.Flags().GetString("admin"); admin != "" {
			m.Pool = poolAt(cmd, admin, s.config.AdminPassword)
		}
		plan, err := m.Plan(cmd.Context(), f.request)
		if err != nil {
			return err
		}
		goesBack := f.request.Backend.Traits().RealQueue || plan.Action == migration.ActionCancel && plan.To.Backend.Traits().RealQueue
		if goesBack && len(s.queue.Pauses()) > 0 {
			return errors.New("an ordinary queue cannot stay paused; run `shardproxy resume` first")
		}
		if f.asJSON {
			m.Out, err = cmd.ErrOrStderr(), printJSON(out, plan)
		} else {
			err = plan.Print(out)
		}
		if err != nil || f.dryRun {
			return err
		}
		m.Terminal = isTerminal(m.Out)
		return m.Run(cmd.Context(), plan)
	})
}

// poolAt asks a sidecar for the status, and says once if a part of it is hidden.
func poolAt(cmd *cobra.Command, admin string, password func() string) func(context.Context) (*status.Pool, error) {
	var told sync.Once
	return func(ctx context.Context) (*status.Pool, error) {
		pool, err := fetchStatus(ctx, admin, password)
		if err == nil && pool.Hidden != "" {
			told.Do(func() { cmd.PrintErrln(display.Text(pool.Hidden)) })
		}
		return pool, err
	}
}
