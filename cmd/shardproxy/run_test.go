package main

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
)

func TestRunChecksTheSettingsAndBuildsTheLogger(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	for line, want := range map[string]string{
		"run --broker=amqp://h --name=a --log-format=json --log-level=warn": `"level":"WARN","msg":"a"}`,
		"run --broker=amqp://h --name=a --log-level=warn":                   "level=WARN msg=a",
		"run --broker=amqp://localhost":                                     "is also the broker's address",
		"run":                                                               "broker: not set",
	} {
		root := &cobra.Command{}
		root.AddCommand(newRunCommand(func(_ context.Context, cfg *config.Config, logger *slog.Logger) error {
			logger.Info("too quiet")
			logger.Warn(cfg.Name)
			return nil
		}))
		if output, _ := runLine(t, root, line); !strings.Contains(output, want) || strings.Contains(output, "too quiet") {
			t.Errorf("%s: %s", line, output)
		}
	}
}
