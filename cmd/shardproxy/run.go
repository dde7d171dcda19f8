package main

import (
	"context"
	"io"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

func newRunCommand(serve func(context.Context, *config.Config, *slog.Logger) error) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the sidecar",
		Long: `Run the sidecar until SIGTERM or SIGINT; a second signal ends it at once.

Each flag is also a YAML key (stream_port) and a variable (SHARDPROXY_STREAM_PORT).
A flag beats a variable, which beats the file.`,
		Example: `  shardproxy run --broker amqp://user:pass@rabbit:5672/ --queue orders --key header:order-id --shards 8
  shardproxy run --broker amqp://user:pass@rabbit:5672/ --exchange '^sharding_' --weights 2,1,1
  SHARDPROXY_BROKER_PASSWORD_FILE=/run/secrets/broker shardproxy run --config shardproxy.yaml`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := loadConfig(cmd)
			if err != nil {
				return err
			}
			if err := cfg.CheckListen(); err != nil {
				return err
			}
			logger := newLogger(cfg, cmd.ErrOrStderr())
			slog.SetDefault(logger)
			go budget.LimitHeap(cmd.Context(), cfg.Memory)
			return serve(cmd.Context(), cfg, logger)
		},
	}
	addSettings(cmd, func(config.Flag) bool { return true })
	// The help keeps the order of the settings: broker, policy, sidecar.
	cmd.PersistentFlags().SortFlags, cmd.Flags().SortFlags = false, false
	return cmd
}

func newLogger(cfg *config.Config, out io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: cfg.LogLevel}
	if cfg.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(out, options))
}
