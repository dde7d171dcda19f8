package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/doctor"
	"github.com/shardproxy/shardproxy/internal/support/display"
)

func newDoctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the settings against a live broker, and print the fixes",
		Long: `Check the settings against a live broker: logins, plugins, grants, broker policies, stream hosts,
and apps that bypass the sidecars. It changes nothing on the broker, and exits with 1 on a fault.
Where the sharding plugin has policies, it prints the configuration that equals them.`,
		Example: `  shardproxy doctor --config shardproxy.yaml
  shardproxy doctor --broker amqp://user:pass@rabbit/ --management http://rabbit:15672 --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := loadConfig(cmd)
			if err != nil {
				return err
			}
			report := doctor.Examine(cmd.Context(), cfg)
			if asJSON {
				err = printJSON(cmd.OutOrStdout(), report)
			} else {
				err = printFindings(cmd.OutOrStdout(), report)
			}
			if err == nil && report.Count(doctor.Fault) > 0 {
				return errors.New("doctor found faults")
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	addConfigFlags(cmd, "queue", "exchange", "key", "backend", "policies")
	return cmd
}

func printFindings(out io.Writer, report *doctor.Report) error {
	var text strings.Builder
	for _, f := range report.Findings {
		place := fmt.Sprintf("vhost %q", f.VHost)
		if f.Name != "" {
			place = fmt.Sprintf("%q in %s", f.Name, place)
		}
		fmt.Fprintf(&text, "%s %s: %s\n  %s\n  fix: %s\n\n", strings.ToUpper(string(f.Severity)), f.Code, place, display.Text(f.Problem), display.Text(f.Fix))
	}
	if report.PluginConfig != "" {
		text.WriteString("# This configuration equals the sharding plugin's policies.\n")
		for line := range strings.SplitSeq(report.PluginConfig, "\n") {
			text.WriteString(display.Text(line) + "\n")
		}
	}
	fmt.Fprintf(&text, "Faults: %d. Warnings: %d. Vhosts: %q.\n", report.Count(doctor.Fault), report.Count(doctor.Warning), report.VHosts)
	_, err := io.WriteString(out, text.String())
	return err
}
