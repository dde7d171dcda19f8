package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

type transport int

const (
	off transport = iota
	overHTTP
	overGRPC
)

// chooseTransport reads the variables that the SDK leaves to its user, for the
// signal "TRACES" or "METRICS". The exporters read all the others.
func chooseTransport(signal string, getenv func(string) string) (transport, error) {
	setting := func(name string) string {
		return strings.TrimSpace(cmp.Or(getenv("OTEL_EXPORTER_OTLP_"+signal+"_"+name), getenv("OTEL_EXPORTER_OTLP_"+name)))
	}
	exporters := strings.Fields(strings.ReplaceAll(strings.ToLower(getenv("OTEL_"+signal+"_EXPORTER")), ",", " "))
	endpoint := setting("ENDPOINT")
	switch {
	case strings.EqualFold(getenv("OTEL_SDK_DISABLED"), "true"), len(exporters) == 0 && endpoint == "",
		slices.Contains(exporters, "none"), slices.Equal(exporters, []string{"prometheus"}):
		return off, nil
	case len(exporters) > 0 && !slices.Contains(exporters, "otlp"):
		return off, fmt.Errorf("OTEL_%s_EXPORTER is %q; use otlp or none", signal, strings.Join(exporters, ","))
	}
	// An exporter that is given no usable endpoint would pick one of its own.
	if address, err := url.Parse(endpoint); err != nil || address.Host == "" {
		return off, fmt.Errorf("neither OTEL_EXPORTER_OTLP_%s_ENDPOINT nor OTEL_EXPORTER_OTLP_ENDPOINT is a URL such as http://collector:4318", signal)
	}
	switch protocol := setting("PROTOCOL"); protocol {
	case "", "http/protobuf":
		return overHTTP, nil
	case "grpc":
		return overGRPC, nil
	default:
		return off, fmt.Errorf("the OTLP protocol is %q; use http/protobuf or grpc", protocol)
	}
}

// spanExporter returns nil when tracing is off. Wrong variables turn a signal
// off with a warning: they are no reason to keep messages from flowing.
func spanExporter(ctx context.Context, log *slog.Logger) sdktrace.SpanExporter {
	var exporter sdktrace.SpanExporter
	chosen, err := chooseTransport("TRACES", os.Getenv)
	switch chosen {
	case overHTTP:
		exporter, err = otlptracehttp.New(ctx)
	case overGRPC:
		exporter, err = otlptracegrpc.New(ctx)
	}
	if chosen == off || err != nil {
		warnUnexported(log, "traces", err)
		return nil
	}
	return loggedSpans{exporter, log}
}

// metricExporter returns nil when metrics are not pushed.
func metricExporter(ctx context.Context, log *slog.Logger) sdkmetric.Exporter {
	var exporter sdkmetric.Exporter
	chosen, err := chooseTransport("METRICS", os.Getenv)
	switch chosen {
	case overHTTP:
		exporter, err = otlpmetrichttp.New(ctx)
	case overGRPC:
		exporter, err = otlpmetricgrpc.New(ctx)
	}
	if chosen == off || err != nil {
		warnUnexported(log, "metrics", err)
		return nil
	}
	return loggedMetrics{exporter, log}
}

func warnUnexported(log *slog.Logger, signal string, err error) {
	if err != nil {
		log.Warn(signal+" are not exported", "cause", err, "remedy", "check the OTEL_* variables and the collector")
	}
}

// loggedSpans and loggedMetrics send failures to the sidecar's log. The SDK
// would hand them to a global handler.
type loggedSpans struct {
	sdktrace.SpanExporter
	log *slog.Logger
}

func (e loggedSpans) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	warnUnexported(e.log, "traces", e.SpanExporter.ExportSpans(ctx, spans))
	return nil
}

type loggedMetrics struct {
	sdkmetric.Exporter
	log *slog.Logger
}

func (e loggedMetrics) Export(ctx context.Context, metrics *metricdata.ResourceMetrics) error {
	warnUnexported(e.log, "metrics", e.Exporter.Export(ctx, metrics))
	return nil
}
