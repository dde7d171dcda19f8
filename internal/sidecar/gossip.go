package sidecar

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/secret"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/membership"
)

const gossipRetryDelay = 5 * time.Second

// gossip keeps this member in the pool of the home vhost's control log.
func (s *Sidecar) gossip(ctx context.Context) {
	for s.config.Gossip != config.GossipOff && ctx.Err() == nil {
		if err := s.gossipOnce(ctx); err != nil {
			s.awaitRetry(ctx, "gossip is not running, so shards are read but not shared evenly", err)
		}
	}
}

// gossipOnce lasts as long as the log's secret, which changes only when the
// vhost is made anew.
func (s *Sidecar) gossipOnce(ctx context.Context) error {
	home := s.engine.Home()
	if err := home.Await(ctx, func(state *layout.State) bool { return state.Secret != nil }); err != nil {
		return err
	}
	root := home.Log.State().Secret
	pool, err := s.startPool(ctx, membership.Config{
		Name: s.engine.ID, Advertise: s.config.GossipAdvertise, Join: s.config.Join, Resolver: resolverAt(s.config.JoinResolver),
		Key: secret.Derive(root, "gossip key"), Label: fmt.Sprintf("shardproxy-%x", secret.Derive(root, "gossip label")[:8]),
		Seeds:  func() []string { return home.Log.State().Peers },
		Report: s.engine.PeerReport, Serve: s.engine.ServeBorrower, Logger: s.logger,
	})
	if err != nil {
		return err
	}
	defer pool.Leave()
	defer s.engine.Peers.Join(pool)()
	s.logger.Info("gossiping", "address", pool.Address())

	var announcing sync.WaitGroup
	defer announcing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	announcing.Go(func() { s.announce(ctx, pool) })
	return home.Await(ctx, func(state *layout.State) bool { return state.Secret != nil && !bytes.Equal(state.Secret, root) })
}

// announce puts this member's address in the log. While an alarm or a fault
// holds that back, the member still finds the others, and they learn of it so.
func (s *Sidecar) announce(ctx context.Context, pool *membership.Pool) {
	for {
		err := s.engine.Home().Log.Append(ctx, layout.Peer{Address: pool.Address()})
		if err == nil {
			pool.Rejoin()
			return
		}
		if !s.awaitRetry(ctx, "the gossip address is not in the control log, so new members may not find this one", err) {
			return
		}
	}
}

// awaitRetry is false when ctx has ended.
func (s *Sidecar) awaitRetry(ctx context.Context, effect string, cause error) bool {
	if ctx.Err() == nil {
		s.logger.Warn(effect, "cause", cause)
	}
	return wait.Sleep(ctx, gossipRetryDelay)
}

// resolverAt asks one DNS server. It is nil, the system's, for no address.
func resolverAt(server string) *net.Resolver {
	if server == "" {
		return nil
	}
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server)
	}}
}

func (s *Sidecar) startPool(ctx context.Context, settings membership.Config) (*membership.Pool, error) {
	host, port, err := net.SplitHostPort(s.config.Gossip)
	if err != nil {
		return nil, err
	}
	movable := host == "" && port == strconv.Itoa(membership.DefaultPort) && settings.Advertise == ""
	if host == "" {
		host, err = s.addressFacingBroker(ctx)
	}
	if err != nil {
		return nil, err
	}
	settings.Bind = net.JoinHostPort(host, port)
	pool, err := membership.Start(settings)
	if movable && errors.Is(err, syscall.EADDRINUSE) {
		// Another sidecar on this host has the port. Peers learn ours from the log.
		settings.Bind = net.JoinHostPort(host, "0")
		return membership.Start(settings)
	}
	return pool, err
}

func (s *Sidecar) addressFacingBroker(ctx context.Context) (string, error) {
	connection, err := s.engine.Dialer.Connect(ctx, s.engine.Home().Name, "address check")
	if err != nil {
		return "", err
	}
	defer connection.Shutdown()
	host, _, err := net.SplitHostPort(connection.LocalAddr().String())
	return host, err
}
