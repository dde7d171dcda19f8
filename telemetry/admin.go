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
	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/display"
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
	// maxReportRequests is for each path that asks the engine. One more waits for slotTimeout.
	maxReportRequests = maxAdminConnections / 4
	slotTimeout       = 3 * time.Second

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
	gate := access{options.Password, options.DistrustLoopback}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if options.Stuck != nil {
			if err := options.Stuck(); err != nil {
				reply(w, http.StatusServiceUnavailable, "stuck: "+display.Text(err.Error()))
				return
			}
		}
		reply(w, http.StatusOK, "ok")
	})
	mux.Handle("GET /readyz", limited(func(w http.ResponseWriter, r *http.Request) {
		if report := options.Readiness(); report.Ready {
			reply(w, http.StatusOK, "ready")
		} else {
			reply(w, http.StatusServiceUnavailable, whyNotReady(report, gate.whyHidden(r)))
		}
	}))
	mux.Handle("GET /metrics", scrape)
	mux.HandleFunc("GET /", servePage)
	mux.Handle("GET /status.json", limited((&poolStatus{options: options, access: gate}).serve))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		if !gate.challenge(w, r) {
			mux.ServeHTTP(w, r)
		}
	})
}

// limited keeps handlers that hang on a stuck engine from taking every
// connection, which would leave none for /healthz.
func limited(handle http.HandlerFunc) http.HandlerFunc {
	slots := semaphore.NewWeighted(maxReportRequests)
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), slotTimeout)
		defer cancel()
		if slots.Acquire(ctx, 1) != nil {
			w.Header().Set("Connection", "close")
			reply(w, http.StatusServiceUnavailable, "earlier requests still wait for an answer; see /healthz")
			return
		}
		defer slots.Release(1)
		handle(w, r)
	}
}

func reply(w http.ResponseWriter, code int, body string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, _ = fmt.Fprintln(w, body)
}

func whyNotReady(report status.Report, whyHidden string) string {
	lines := []string{"not ready: waiting for the broker and the layouts"}
	if report.Stopping {
		lines[0] = "not ready: stopping"
	}
	problems := report.Problems
	if whyHidden != "" {
		problems = status.ProblemsWithoutKeys(problems)
	}
	for _, problem := range problems {
		lines = append(lines, display.Text(strings.TrimSuffix(problem.Code+": "+problem.Cause+"; "+problem.Remedy, "; ")))
	}
	if !slices.Equal(problems, report.Problems) {
		lines = append(lines, whyHidden)
	}
	return strings.Join(lines, "\n")
}

// poolStatus serves /status.json. Requests that arrive together share one
// round of questions to the pool.
type poolStatus struct {
	options Options
	access  access

	mu       sync.Mutex
	reports  []status.Report
	gathered time.Time
	// documents has the reports' JSON for each answer of whyHidden.
	documents map[string][]byte
}

func (s *poolStatus) serve(w http.ResponseWriter, r *http.Request) {
	document, err := s.current(r.Context(), s.access.whyHidden(r))
	if err != nil {
		reply(w, http.StatusInternalServerError, err.Error())
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(document)
}

func (s *poolStatus) current(ctx context.Context, whyHidden string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.gathered) >= statusLifetime {
		s.reports = s.gather(ctx)
		s.gathered, s.documents = time.Now(), map[string][]byte{}
	}
	if document, known := s.documents[whyHidden]; known {
		return document, nil
	}
	var pool status.Pool
	if whyHidden == "" {
		pool = status.Merge(s.reports)
	} else {
		pool = status.MergeWithoutKeys(s.reports, whyHidden)
	}
	pool.Time = s.gathered.UTC()
	document, err := json.Marshal(pool)
	if err != nil {
		return nil, fmt.Errorf("encoding the status: %w", err)
	}
	s.documents[whyHidden] = document
	return document, nil
}

func (s *poolStatus) gather(ctx context.Context) []status.Report {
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
	return reports
}
