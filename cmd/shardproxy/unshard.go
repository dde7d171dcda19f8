package main

import (
	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/routing"
)

func newUnshardCommand() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "unshard NAME",
		Short: "Return a sharded queue to one ordinary queue",
		Long: `Move a sharded queue back into one ordinary queue of its name, while apps run. When the
command returns, apps can connect straight to the broker. No policy shards the queue again;
reshard and migrate do.

A queue that came from the sharding plugin goes back to it, unless migrate --finish was run.`,
		Example: `  shardproxy unshard orders --broker amqp://user:pass@rabbit:5672/ --dry-run
  shardproxy unshard orders --config shardproxy.yaml`,
		RunE: func(cmd *cobra.Command, args []string) error {
			flags.request.Backend = routing.Plain
			return flags.run(cmd, args[0])
		},
	}
	flags.add(cmd)
	return cmd
}
