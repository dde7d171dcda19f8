package telemetry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/shardproxy/shardproxy/internal/display"
	"github.com/shardproxy/shardproxy/internal/status"
)

const (
	maxAdminConnections = 128
	maxHeaderBytes      = 16 << 10
	readTimeout         = 5 * time.Second
	writeTimeout        = 20 * time.Second
	idleTimeout         = 30 * time.Second
	// statusLifetime keeps many watchers from costing the pool more than one.
	statusLifetime = 500 * time.Millisecond
	// gatherTimeout is how long the other members have to answer.
	gatherTimeout = 2 * time.Second

	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

func (t *Telemetry) serve(ctx context.Context, options Options, scrape http.Handler) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", options.Admin)
	if err != nil {
		return fmt.Errorf("cannot serve the admin address; choose another with --admin: %w", err)
	}
	t.address = listener.Addr().String()
	server := &http.Server{
		Handler: routes(options, scrape), MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
		ErrorLog: slog.NewLogLogger(options.Logger.Handler(), slog.LevelDebug),
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(netutil.LimitListener(listener, maxAdminConnections)); !errors.Is(err, http.ErrServerClosed) {
			options.Logger.Error("the admin listener stopped", "cause", err, "remedy", "restart the sidecar")
		}
	})
	// Every request is read-only, so none is worth delaying an exit for.
	t.stops = append(t.stops, func(context.Context) error {
		defer serving.Wait()
		return server.Close()
	})
	return nil
}

func routes(options Options, scrape http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if report := options.Readiness(); report.Ready {
			reply(w, http.StatusOK, "ready")
		} else {
			reply(w, http.StatusServiceUnavailable, whyNotReady(report))
		}
	})
	mux.Handle("GET /metrics", scrape)
	mux.HandleFunc("GET /", servePage)
	mux.Handle("GET /status.json", &poolStatus{options: options})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		mux.ServeHTTP(w, r)
	})
}

func reply(w http.ResponseWriter, code int, body string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, _ = fmt.Fprintln(w, body)
}

func whyNotReady(report status.Report) string {
	lines := []string{"not ready: waiting for the broker and the layouts"}
	if report.Stopping {
		lines[0] = "not ready: stopping"
	}
	for _, problem := range report.Problems {
		lines = append(lines, display.Text(strings.TrimSuffix(problem.Code+": "+problem.Cause+"; "+problem.Remedy, "; ")))
	}
	return strings.Join(lines, "\n")
}

// poolStatus serves /status.json. Requests that arrive together share one
// round of questions to the pool.
type poolStatus struct {
	options Options

	mu       sync.Mutex
	document []byte
	expires  time.Time
}

func (s *poolStatus) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	document, err := s.current(r.Context())
	if err != nil {
		reply(w, http.StatusInternalServerError, err.Error())
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(document)
}

func (s *poolStatus) current(ctx context.Context) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().Before(s.expires) {
		return s.document, nil
	}
	// Others will get this answer, so one client's leaving must not cut it short.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), gatherTimeout)
	defer cancel()
	var reports []status.Report
	if s.options.Pool != nil {
		reports = s.options.Pool(ctx)
	}
	// The pool's report of this member is the fuller one: it has every shard's backlog.
	if !slices.ContainsFunc(reports, func(r status.Report) bool { return r.Member == s.options.Member }) {
		reports = append(reports, s.options.Local())
	}
	pool := status.Merge(reports)
	pool.Time = time.Now().UTC()
	document, err := json.Marshal(pool)
	if err != nil {
		return nil, fmt.Errorf("encoding the status: %w", err)
	}
	s.document, s.expires = document, time.Now().Add(statusLifetime)
	return s.document, nil
}
