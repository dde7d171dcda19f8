package main

import (
	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/migration"
)

func newCancelCommand() *cobra.Command {
	flags := changeFlags{request: migration.Request{Cancel: true}}
	cmd := &cobra.Command{
		Use:   "cancel NAME",
		Short: "Undo the layout change that is under way",
		Long: `Return a queue to the shape that it had before the reshard, migrate or unshard that is under way.
Nothing is lost or reordered: what that change has put into its shards is delivered after the older
backlog, and before new messages. The command returns when every sidecar publishes the earlier way.
To go on to another shape instead, give reshard, migrate or unshard the flag --supersede.`,
		Example: `  shardproxy cancel orders --broker amqp://user:pass@rabbit:5672/ --dry-run
  shardproxy cancel orders --config shardproxy.yaml`,
		RunE: func(cmd *cobra.Command, args []string) error { return flags.run(cmd, args[0]) },
	}
	flags.add(cmd)
	return cmd
}
