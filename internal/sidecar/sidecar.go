// Package sidecar wires the parts of a running sidecar together.
package sidecar

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/buildinfo"
	"github.com/shardproxy/shardproxy/internal/support/quietlog"
	"github.com/shardproxy/shardproxy/proxy"
	"github.com/shardproxy/shardproxy/telemetry"
)

const (
	// quietPeriod is how long a stopping sidecar waits after its last app has
	// gone, since an app may open one more connection on its way out.
	quietPeriod = time.Second
	// windDown bounds each step of stopping that follows the grace period.
	windDown     = 2 * time.Second
	pollInterval = 20 * time.Millisecond
)

// Sidecar is a running sidecar.
type Sidecar struct {
	config    *config.Config
	logger    *slog.Logger
	silence   func()
	engine    *engine.Engine
	server    *proxy.Server
	telemetry *telemetry.Telemetry

	leavePool context.CancelFunc
	gossiping sync.WaitGroup
}

// Run serves until ctx ends, then stops in order.
func Run(ctx context.Context, cfg *config.Config, logger *slog.Logger) error {
	s, err := Start(ctx, cfg, logger)
	if err != nil {
		return err
	}
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), cfg.Grace)
	defer cancel()
	s.Stop(grace)
	return nil
}

// Start listens and returns. The broker need not be up.
func Start(ctx context.Context, cfg *config.Config, logger *slog.Logger) (*Sidecar, error) {
	logger, silence := quietlog.New(logger)
	e := engine.New(cfg, logger)
	s := &Sidecar{config: cfg, logger: logger, silence: silence, engine: e}
	// The admin address is served before the apps are.
	var serving atomic.Pointer[proxy.Server]
	var err error
	s.telemetry, err = telemetry.Start(ctx, telemetry.Options{
		Admin: cfg.Admin, Version: buildinfo.Version(), Member: e.ID, Logger: logger, Pool: e.PoolReports,
		Password: cfg.AdminPassword, DistrustLoopback: cfg.AdminLogin == config.LoginAlways,
		Readiness: e.Report, Stuck: func() error { return cmp.Or(e.Stuck(), serving.Load().Stuck()) },
		Local: func() status.Report {
			e.PollBacklogs(false)
			return e.Report()
		},
	})
	if err != nil {
		silence()
		return nil, fmt.Errorf("admin: %w", err)
	}
	e.Hooks = s.telemetry.Hooks()
	s.server, err = proxy.Listen(cfg, e, logger)
	if err != nil {
		s.stopTelemetry()
		silence()
		return nil, fmt.Errorf("listen: %w", err)
	}
	serving.Store(s.server)
	e.Start()
	var pool context.Context
	pool, s.leavePool = context.WithCancel(context.WithoutCancel(ctx))
	s.gossiping.Go(func() { s.gossip(pool) })
	logger.Info("listening", "amqp", s.Address(), "admin", s.AdminAddress(), "member", e.ID, "version", buildinfo.Version())
	return s, nil
}

// Address is where apps connect.
func (s *Sidecar) Address() string { return s.server.Address() }

// AdminAddress is where the HTTP endpoints are, or "".
func (s *Sidecar) AdminAddress() string { return s.telemetry.Address() }

// Health is nil once the sidecar is ready.
func (s *Sidecar) Health() error { return s.engine.Health() }

// Stop gives up the shards in order, and serves the apps' acks and publishes
// until they have gone or grace ends. Once it returns, nothing more is logged.
func (s *Sidecar) Stop(grace context.Context) {
	s.logger.Info("stopping: no more deliveries; serving the apps until they have gone")
	s.engine.Withdraw()
	s.awaitApps(grace)
	s.server.Close()
	ctx, cancel := context.WithTimeout(context.Background(), windDown)
	defer cancel()
	s.engine.Close(ctx)
	s.leavePool()
	s.gossiping.Wait()
	s.stopTelemetry()
	s.logger.Info("stopped")
	s.silence()
}

func (s *Sidecar) awaitApps(grace context.Context) {
	quietAt := time.Now().Add(quietPeriod)
	for grace.Err() == nil {
		if s.engine.Connections.Load() > 0 {
			quietAt = time.Now().Add(quietPeriod)
		} else if time.Now().After(quietAt) && !s.engine.Lends() {
			return
		}
		time.Sleep(pollInterval)
	}
}

func (s *Sidecar) stopTelemetry() {
	ctx, cancel := context.WithTimeout(context.Background(), windDown)
	defer cancel()
	if err := s.telemetry.Shutdown(ctx); err != nil {
		s.logger.Warn("the last telemetry could not be sent", "cause", err)
	}
}
