package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

const (
	sessionOpenTimeout  = 30 * time.Second
	sessionCloseTimeout = 3 * time.Second
)

// session is a command's view of the vhost of the broker URL.
type session struct {
	config *config.Config
	vhost  *control.VHost
	queue  *control.Queue
}

// withQueue runs work on a sharded queue, once the control log has been read.
func withQueue(cmd *cobra.Command, name string, work func(*session) error) error {
	return withVHost(cmd, name, func(s *session) error {
		if s.queue == nil {
			return notShardedError(s.vhost.Name, name)
		}
		return work(s)
	})
}

func notShardedError(vhost, name string) error {
	return fmt.Errorf("vhost %q has no sharded queue %q; it gets a layout when an app declares or consumes it through a sidecar", vhost, name)
}

// withVHost is withQueue for work that can do without a layout. The session's queue is then nil.
func withVHost(cmd *cobra.Command, name string, work func(*session) error) error {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), sessionOpenTimeout)
	defer cancel()
	vhost := cfg.Brokers[0].VHost
	// Following the log would create it, which must not happen in a vhost that was named by mistake.
	state, err := peekState(ctx, cfg, vhost)
	switch {
	case errors.Is(err, controllog.ErrTruncated), errors.Is(err, rabbit.ErrNoReplica):
		// Following the log asks the running sidecars for what is missing, or finds another node.
	case err != nil:
		return err
	case !state.Founded():
		return notShardedError(vhost, name)
	}
	if cfg.LogLevel == slog.LevelInfo {
		cfg.LogLevel = slog.LevelWarn
	}
	s := &session{config: cfg, vhost: control.Open(sharded.NewMember(cfg, newLogger(cfg, cmd.ErrOrStderr())), vhost)}
	defer s.close()
	if err := s.vhost.Log.Sync(ctx); err != nil {
		return fmt.Errorf("reading the control log of vhost %q: %w", vhost, err)
	}
	s.queue = s.vhost.Queue(name)
	return work(s)
}

func peekState(ctx context.Context, cfg *config.Config, vhost string) (*layout.State, error) {
	connection, err := cfg.Dialer().Connect(ctx, vhost, "command")
	if err != nil {
		return nil, err
	}
	defer connection.Shutdown()
	return controllog.Peek(ctx, connection)
}

func (s *session) close() {
	ctx, cancel := context.WithTimeout(context.Background(), sessionCloseTimeout)
	defer cancel()
	s.vhost.Resign(ctx)
	s.vhost.Close()
}
