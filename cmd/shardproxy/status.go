package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/display"
)

const (
	statusTimeout  = 10 * time.Second
	watchInterval  = 2 * time.Second
	maxStatusBytes = 64 << 20
	clearScreen    = "\x1b[H\x1b[2J"
)

func newStatusCommand() *cobra.Command {
	var asJSON, watch bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the pool's queues, shards, holders and lag",
		Long:  "Ask one running sidecar about its whole pool: members, shards, lag, hot keys, layout changes and problems.",
		Example: `  shardproxy status
  shardproxy status --admin 127.0.0.1:15681 --watch
  shardproxy status --admin orders-0:15680 --admin-password-file /run/secrets/admin
  shardproxy status --json | jq '.queues[] | {name, health, lag}'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings, err := loadOfflineConfig(cmd)
			if err != nil {
				return err
			}
			if settings.Admin == "" {
				return usageErrorf("the admin address is off; give a sidecar's with --admin")
			}
			if watch {
				return watchStatus(cmd, settings, asJSON)
			}
			pool, err := fetchStatus(cmd.Context(), settings.Admin, settings.AdminPassword)
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), pool)
			}
			_, err = io.WriteString(cmd.OutOrStdout(), renderStatus(pool, &status.Pool{}))
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print /status.json; with --watch, one document on each line")
	cmd.Flags().BoolVar(&watch, "watch", false, "refresh every two seconds, with rates")
	addSettings(cmd, func(flag config.Flag) bool {
		return slices.Contains([]string{"config", "admin", "admin-password", "admin-password-file"}, flag.Name)
	})
	return cmd
}

// watchStatus outlasts a sidecar's restart, which is when people watch.
func watchStatus(cmd *cobra.Command, settings *config.Config, asJSON bool) error {
	out, previous, separator := cmd.OutOrStdout(), &status.Pool{}, "\n"
	if isTerminal(out) {
		separator = clearScreen
	}
	for tick := time.Tick(watchInterval); ; {
		pool, err := fetchStatus(cmd.Context(), settings.Admin, settings.AdminPassword)
		switch {
		case cmd.Context().Err() != nil:
			return nil
		case err != nil:
			_, err = fmt.Fprintln(cmd.ErrOrStderr(), "shardproxy:", display.Text(err.Error()))
		case asJSON:
			err = json.NewEncoder(out).Encode(pool)
		default:
			_, err = io.WriteString(out, separator+renderStatus(pool, previous))
			previous = pool
		}
		if err != nil {
			return err
		}
		select {
		case <-cmd.Context().Done():
		case <-tick:
		}
	}
}

func isTerminal(out io.Writer) bool {
	file, isFile := out.(*os.File)
	if !isFile {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

func fetchStatus(ctx context.Context, admin string, password func() string) (*status.Pool, error) {
	// The setting is a listening address, so it may name every interface.
	if host, port, err := net.SplitHostPort(admin); err == nil && (host == "" || net.ParseIP(host).IsUnspecified()) {
		admin = net.JoinHostPort("localhost", port)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+admin+"/status.json", nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	if password != nil && password() != "" {
		request.SetBasicAuth("shardproxy", password())
	}
	response, err := (&http.Client{Timeout: statusTimeout}).Do(request)
	if err != nil {
		return nil, fmt.Errorf("no sidecar answers at %s; give its admin address with --admin: %w", admin, err)
	}
	defer func() { _ = response.Body.Close() }()
	var pool status.Pool
	err = json.NewDecoder(io.LimitReader(response.Body, maxStatusBytes)).Decode(&pool)
	switch {
	case pool.Format > status.Format:
		return nil, fmt.Errorf("the sidecar at %s uses status format %d; use its version of shardproxy", admin, pool.Format)
	case response.StatusCode == http.StatusServiceUnavailable:
		return nil, fmt.Errorf("%s is too busy to answer, or is stuck; see its /healthz", admin)
	case err != nil || pool.Format != status.Format:
		return nil, fmt.Errorf("%s sent no sidecar's status (HTTP %s); check --admin", admin, response.Status)
	}
	return &pool, nil
}
