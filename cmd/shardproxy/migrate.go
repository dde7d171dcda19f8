package main

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/routing"
)

func newMigrateCommand() *cobra.Command {
	var (
		flags    changeFlags
		to       string
		backends = []string{string(routing.Stream), string(routing.Quorum), string(routing.Classic)}
	)
	cmd := &cobra.Command{
		Use:   "migrate NAME",
		Short: "Move a queue to classic, quorum or stream shards while apps run",
		Long: `Move a sharded queue, or one that the sharding plugin shards, to another type of shard.
For each key, the old backlog is delivered first. Every move can be undone by another.

--finish removes what was kept for a way back: the super streams of earlier layouts, and the
sharding plugin's queues. After it the plugin can be disabled.`,
		Example: `  shardproxy migrate orders --broker amqp://user:pass@rabbit:5672/ --to stream --dry-run
  shardproxy migrate orders --config shardproxy.yaml --to stream --shards 6 --max-age 3D
  shardproxy migrate orders --config shardproxy.yaml --finish`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("to") && !slices.Contains(backends, to) {
				return usageErrorf("--to must be stream, quorum or classic, not %q", to)
			}
			flags.request.Backend = routing.Backend(to)
			return flags.run(cmd, args[0])
		},
	}
	cmd.Flags().StringVar(&to, "to", "", "`TYPE` of the new shards: stream, quorum or classic")
	cmd.Flags().BoolVar(&flags.request.Finish, "finish", false, "remove the sharding plugin's queues and the super streams of earlier layouts")
	flags.addShape(cmd)
	flags.add(cmd)
	cmd.MarkFlagsOneRequired("to", "finish", "force")
	_ = cmd.RegisterFlagCompletionFunc("to", cobra.FixedCompletions(backends, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}
