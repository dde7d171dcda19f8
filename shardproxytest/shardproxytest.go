// Package shardproxytest runs a sidecar inside a Go test, in front of a broker
// that the test provides.
package shardproxytest

import (
	"context"
	"log/slog"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/sidecar"
)

const (
	readyTimeout = 30 * time.Second
	pollInterval = 10 * time.Millisecond
	freePort     = "127.0.0.1:0"
)

// Sidecar is a running sidecar.
type Sidecar struct {
	amqpURL, adminURL string
	stop              func()
}

// Start runs a sidecar on free loopback ports until the test ends, and returns
// once it is ready. The flags are those of `shardproxy run`; SHARDPROXY_
// variables are not read. Its log goes to the test's. Sidecars with the same
// broker and vhost form a pool. Give --management where the broker's management
// API is not on its standard port.
func Start(t testing.TB, brokerURL string, flags ...string) *Sidecar {
	t.Helper()
	defaults := []string{"--broker", brokerURL, "--listen", freePort, "--admin", freePort, "--gossip", freePort, "--grace", "1s"}
	cfg, err := config.FromArgs(append(defaults, flags...)...)
	if err != nil {
		t.Fatalf("shardproxy: %v", err)
	}
	logger := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: cfg.LogLevel}))
	running, err := sidecar.Start(context.Background(), cfg, logger)
	if err != nil {
		t.Fatalf("shardproxy: %v", err)
	}
	s := &Sidecar{amqpURL: appURL(cfg, running.Address()), adminURL: "http://" + running.AdminAddress()}
	s.stop = sync.OnceFunc(func() {
		grace, cancel := context.WithTimeout(context.Background(), cfg.Grace)
		defer cancel()
		running.Stop(grace)
	})
	t.Cleanup(s.Stop)
	deadline := time.Now().Add(readyTimeout)
	for err := running.Health(); err != nil; err = running.Health() {
		if time.Now().After(deadline) {
			t.Fatalf("shardproxy: not ready after %s: %v", readyTimeout, err)
		}
		time.Sleep(pollInterval)
	}
	return s
}

func appURL(cfg *config.Config, address string) string {
	home := cfg.Brokers[0]
	scheme := "amqp"
	if cfg.ListenTLS != nil {
		scheme = "amqps"
	}
	return scheme + "://" + url.UserPassword(home.User, home.Password()).String() + "@" + address + "/" + url.PathEscape(home.VHost)
}

// AmqpURL is where the app connects. It has the broker URL's account and vhost.
func (s *Sidecar) AmqpURL() string { return s.amqpURL }

// AdminURL is the base of /status.json, /metrics and the status page.
func (s *Sidecar) AdminURL() string { return s.adminURL }

// Stop ends the sidecar before the test does, as SIGTERM would.
func (s *Sidecar) Stop() { s.stop() }
