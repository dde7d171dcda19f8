package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/sidecar"
	"github.com/shardproxy/shardproxy/internal/support/buildinfo"
	"github.com/shardproxy/shardproxy/internal/support/display"
)

// Exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
)

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "shardproxy",
		Short: "Shard a hot RabbitMQ queue without changing the apps",
		Long: `shardproxy is a sidecar that speaks AMQP 0-9-1. Point an app at it in place of the broker:
a queue that a policy names becomes several shards, in order by key, and all else is relayed.`,
		Example: `  shardproxy run --broker amqp://user:pass@rabbit:5672/ --queue orders --key header:order-id --shards 8
  shardproxy run --config shardproxy.yaml
  shardproxy route orders 1042 --config shardproxy.yaml
  source <(shardproxy completion bash)`,
		Version:       buildinfo.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("shardproxy {{.Version}}\n")
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return config.FlagError(err) })
	root.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	root.AddCommand(
		newRunCommand(sidecar.Run),
		newAdviseCommand(),
		newDoctorCommand(),
		newReshardCommand(), newMigrateCommand(), newUnshardCommand(), newCancelCommand(),
		newPeekCommand(), newParkCommand(), newPauseCommand(), newResumeCommand(),
		newDLQCommand(), newOffsetsCommand(),
		newRouteCommand(),
		newStatusCommand(),
		newVersionCommand(),
	)
	return root
}

// usageError is a mistake in what the user typed.
type usageError struct{ error }

func usageErrorf(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// execute runs a command line, reports its error and returns the exit code.
func execute(ctx context.Context, root *cobra.Command, args []string) int {
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		// Cobra checks these only later, when a mistake would pass for a failure.
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	_, badSetting := errors.AsType[*config.Error](err)
	_, badUsage := errors.AsType[usageError](err)
	message, code := err.Error(), exitFailure
	switch {
	case badUsage || !started:
		message = fmt.Sprintf("%s\nSee '%s --help'.", strings.TrimSpace(config.Redact(message)), cmd.CommandPath())
		code = exitUsage
	case badSetting:
		code = exitUsage
	}
	for line := range strings.SplitSeq("shardproxy: "+strings.ReplaceAll(message, "\t", "  "), "\n") {
		root.PrintErrln(display.Text(line))
	}
	return code
}

// addConfigFlags gives a command every setting as a flag. Its help shows those
// that reach the broker, and the ones named in shown. A flag that the command
// defines itself, before or after, takes the place of the setting's.
func addConfigFlags(cmd *cobra.Command, shown ...string) {
	addSettings(cmd, func(flag config.Flag) bool {
		return flag.Group == config.GroupBroker || slices.Contains(shown, flag.Name)
	})
}

func addSettings(cmd *cobra.Command, show func(config.Flag) bool) {
	settings := cmd.PersistentFlags()
	config.AddFlags(settings)
	for _, flag := range config.Flags() {
		settings.Lookup(flag.Name).Hidden = !show(flag)
		if len(flag.Choices) > 0 {
			// This fails only where the command's own flag has its own completion.
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(flag.Choices, cobra.ShellCompDirectiveNoFileComp))
		}
	}
}

// loadConfig reads the settings of a command that reaches the broker.
func loadConfig(cmd *cobra.Command) (*config.Config, error) {
	return config.Load(config.Sources{Flags: cmd.Flags(), Environ: os.Environ()})
}

// loadOfflineConfig needs neither a broker nor the files of secrets.
func loadOfflineConfig(cmd *cobra.Command) (*config.Config, error) {
	return config.Load(config.Sources{Flags: cmd.Flags(), Environ: os.Environ(), Offline: true})
}

func printJSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
