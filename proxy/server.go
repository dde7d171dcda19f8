// Package proxy is the sidecar's AMQP face. It accepts apps, and opens for each a
// connection to the broker with the app's own login. Package session does the rest.
package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/session"
)

const (
	acceptRetryDelay = 100 * time.Millisecond
	// layoutsTimeout is how long an opening connection waits for its vhost's layouts.
	layoutsTimeout = 5 * time.Second
)

// Server accepts app connections.
type Server struct {
	engine   *engine.Engine
	config   *config.Config
	logger   *slog.Logger
	listener net.Listener
	sessions *session.Host

	// ctx ends when the remaining apps are to be sent away.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
}

// Listen starts serving on the configured address.
func Listen(cfg *config.Config, e *engine.Engine, logger *slog.Logger) (*Server, error) {
	listener, err := net.Listen("tcp", cfg.Listen)
	if err != nil {
		return nil, err
	}
	if cfg.ListenTLS != nil {
		listener = tls.NewListener(listener, cfg.ListenTLS)
	}
	s := &Server{engine: e, config: cfg, logger: logger, listener: listener, sessions: session.NewHost(logger, e.Hooks, cfg.Memory)}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.tasks.Go(s.accept)
	s.tasks.Go(func() { s.sessions.WatchLocks(s.ctx) })
	return s, nil
}

// Address is where apps connect.
func (s *Server) Address() string { return s.listener.Addr().String() }

// Close tells the remaining apps that the sidecar is going, and waits until
// their connections have ended, which takes a few seconds at most.
func (s *Server) Close() {
	_ = s.listener.Close()
	s.cancel()
	s.tasks.Wait()
}

func (s *Server) accept() {
	for {
		socket, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			s.logger.Warn("cannot accept a connection", "cause", err)
			time.Sleep(acceptRetryDelay)
			continue
		}
		if s.engine.Connections.Add(1) > int64(s.config.MaxConnections) {
			s.engine.Connections.Add(-1)
			s.logger.Warn("refused a connection: max_connections is reached", "limit", s.config.MaxConnections)
			_ = socket.Close()
			continue
		}
		s.tasks.Go(func() {
			defer s.engine.Connections.Add(-1)
			s.serve(socket)
		})
	}
}

func (s *Server) serve(socket net.Conn) {
	h, err := s.shakeHands(socket)
	if err != nil {
		s.logger.Debug("a connection did not open", "app", socket.RemoteAddr().String(), "cause", err)
		return
	}
	vhost := s.engine.Enter(h.vhost)
	defer s.engine.Leave(h.vhost)
	layouts, cancel := context.WithTimeout(s.ctx, layoutsTimeout)
	// Without the layouts, calls on names that a policy matches fail one by one.
	_ = vhost.Log.Ready(layouts)
	cancel()
	s.sessions.Serve(s.ctx, vhost, h.app.Socket, h.broker.Socket, h.terms)
}

// Stuck is nil unless some connection's lock has not come free for a long time. The server may be nil.
func (s *Server) Stuck() error {
	if s == nil || s.ctx.Err() != nil {
		return nil
	}
	return s.sessions.Stuck()
}
