// Package telemetry shows a sidecar to its operators: health checks, metrics,
// traces, and the status of its pool as JSON and as a page.
//
// It sets no OpenTelemetry global, so several sidecars may share a process.
package telemetry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/attribute"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/internal/support/observe"
)

const (
	scope = "github.com/shardproxy/shardproxy"
	// maxSeries limits each metric. The SDK sums the rest into an overflow series.
	maxSeries = 32768
	// maxScrapes limits the scrapes that run at once, as each builds every series.
	maxScrapes = 4
)

// Options say what to show, and where.
type Options struct {
	// Admin is the HTTP address. Its port may be 0, and "" means no listener.
	Admin           string
	Version, Member string
	// Local returns this member's report. It is called from several goroutines,
	// from the moment of Start until Shutdown returns.
	Local func() status.Report
	// Readiness is a cheaper Local for probes, which need no backlogs. It is optional.
	Readiness func() status.Report
	// Pool returns the reports of the members that answer before ctx ends.
	Pool func(context.Context) []status.Report
	// Stuck says why the data path has stopped, which fails /healthz. It is optional.
	// It must not block, and anyone may read its text.
	Stuck func() error
	// Password returns the current password that shows keys. Nil means no login.
	Password func() string
	// DistrustLoopback makes local clients log in too.
	DistrustLoopback bool
	Logger           *slog.Logger
}

// Telemetry is a running set of exporters and the admin listener.
type Telemetry struct {
	hooks   observe.Hooks
	address string
	stops   []func(context.Context) error
}

// Start listens on the admin address and starts the exporters that the OTEL_*
// variables ask for. They run until Shutdown, not until ctx ends, so that a
// stopping sidecar stays visible.
func Start(ctx context.Context, options Options) (*Telemetry, error) {
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	if options.Readiness == nil {
		options.Readiness = options.Local
	}
	t := &Telemetry{}
	if err := t.start(ctx, options); err != nil {
		return nil, errors.Join(err, t.Shutdown(ctx))
	}
	return t, nil
}

func (t *Telemetry) start(ctx context.Context, options Options) error {
	service, err := resource.New(ctx, resource.WithTelemetrySDK(), resource.WithAttributes(
		attribute.String("service.name", "shardproxy"),
		text("service.version", options.Version),
		text("service.instance.id", options.Member),
	), resource.WithFromEnv())
	if err != nil {
		options.Logger.Warn("some resource attributes are ignored", "cause", err, "remedy", "write OTEL_RESOURCE_ATTRIBUTES as key=value,key=value")
	}
	if exporter := spanExporter(ctx, options.Logger); exporter != nil {
		provider := sdktrace.NewTracerProvider(sdktrace.WithResource(service), sdktrace.WithBatcher(exporter))
		t.stops = append(t.stops, provider.Shutdown)
		t.hooks.Tracer = tracer{provider.Tracer(scope)}
	}
	var readers []sdkmetric.Option
	if exporter := metricExporter(ctx, options.Logger); exporter != nil {
		readers = append(readers, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(exporter)))
	}
	if options.Admin == "" {
		return t.startMetrics(options, service, readers)
	}
	reader, scrape, err := scrapeEndpoint()
	if err != nil {
		return err
	}
	if err := t.startMetrics(options, service, append(readers, sdkmetric.WithReader(reader))); err != nil {
		return err
	}
	return t.serve(ctx, options, scrape)
}

func (t *Telemetry) startMetrics(options Options, service *resource.Resource, readers []sdkmetric.Option) error {
	if len(readers) == 0 {
		return nil
	}
	provider := sdkmetric.NewMeterProvider(append(readers, sdkmetric.WithResource(service), sdkmetric.WithCardinalityLimit(maxSeries))...)
	t.stops = append(t.stops, provider.Shutdown)
	meter := provider.Meter(scope)
	var err error
	t.hooks.ConfirmLatency, err = confirmLatency(meter)
	return errors.Join(err, observeReports(meter, options.Local))
}

func scrapeEndpoint() (sdkmetric.Reader, http.Handler, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), collectors.NewGoCollector())
	reader, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo())
	if err != nil {
		return nil, nil, fmt.Errorf("setting up /metrics: %w", err)
	}
	return reader, promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}), nil
}

// Hooks returns what the data path should call. Whatever is off is nil.
func (t *Telemetry) Hooks() observe.Hooks { return t.hooks }

// Address returns the admin listener's host and port, or "" when there is none.
func (t *Telemetry) Address() string { return t.address }

// Shutdown closes the listener and exports what is left, until ctx ends.
func (t *Telemetry) Shutdown(ctx context.Context) error {
	var errs []error
	for _, stop := range slices.Backward(t.stops) {
		errs = append(errs, stop(ctx))
	}
	t.stops = nil
	return errors.Join(errs...)
}

// text makes an attribute of users' text. One invalid byte would fail a whole
// scrape or export.
func text(key, value string) attribute.KeyValue {
	if !utf8.ValidString(value) {
		value = display.Text(value)
	}
	return attribute.String(key, value)
}
