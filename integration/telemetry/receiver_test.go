package telemetry_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	metricservice "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	traceservice "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	common "go.opentelemetry.io/proto/otlp/common/v1"
	metrics "go.opentelemetry.io/proto/otlp/metrics/v1"
	trace "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// receiver is an OTLP collector that keeps all spans, and each sidecar's latest metrics.
type receiver struct {
	mu      sync.Mutex
	spans   []*trace.Span
	metrics map[string][]*metrics.ScopeMetrics
}

type traceService struct {
	traceservice.UnimplementedTraceServiceServer
	*receiver
}

func (r traceService) Export(_ context.Context, request *traceservice.ExportTraceServiceRequest) (*traceservice.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			r.spans = append(r.spans, scope.GetSpans()...)
		}
	}
	return &traceservice.ExportTraceServiceResponse{}, nil
}

type metricService struct {
	metricservice.UnimplementedMetricsServiceServer
	*receiver
}

func (r metricService) Export(_ context.Context, request *metricservice.ExportMetricsServiceRequest) (*metricservice.ExportMetricsServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, resource := range request.GetResourceMetrics() {
		r.metrics[attribute(resource.GetResource().GetAttributes(), "service.instance.id")] = resource.GetScopeMetrics()
	}
	return &metricservice.ExportMetricsServiceResponse{}, nil
}

func overHTTP[Request, Response any](t *testing.T, export func(context.Context, *Request) (Response, error)) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // The sidecar was killed as its test ended.
		}
		request := new(Request)
		if err := proto.Unmarshal(body, any(request).(proto.Message)); err != nil {
			t.Errorf("%s: %v", r.URL.Path, err)
		}
		_, _ = export(r.Context(), request)
	}
}

// startReceiver also returns the variables that aim a sidecar at it, by each protocol.
func startReceiver(t *testing.T) (r *receiver, byHTTP, byGRPC []string) {
	r = &receiver{metrics: map[string][]*metrics.ScopeMetrics{}}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/traces", overHTTP(t, traceService{receiver: r}.Export))
	mux.Handle("POST /v1/metrics", overHTTP(t, metricService{receiver: r}.Export))
	web := httptest.NewServer(mux)
	t.Cleanup(web.Close)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listening", err)
	server := grpc.NewServer()
	traceservice.RegisterTraceServiceServer(server, traceService{receiver: r})
	metricservice.RegisterMetricsServiceServer(server, metricService{receiver: r})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	variables := func(protocol, endpoint string) []string {
		return []string{
			"OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol, "OTEL_EXPORTER_OTLP_ENDPOINT=" + endpoint,
			"OTEL_METRIC_EXPORT_INTERVAL=200", "OTEL_BSP_SCHEDULE_DELAY=100",
		}
	}
	return r, variables("http/protobuf", web.URL), variables("grpc", "http://"+listener.Addr().String())
}

func attribute(attributes []*common.KeyValue, key string) string {
	for _, pair := range attributes {
		if pair.GetKey() == key {
			return pair.GetValue().GetStringValue()
		}
	}
	return ""
}

// total sums a counter, or a histogram's counts, over all sidecars and series.
func (r *receiver) total(name string) (total int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, scopes := range r.metrics {
		for _, scope := range scopes {
			for _, metric := range scope.GetMetrics() {
				if metric.GetName() != name {
					continue
				}
				for _, point := range metric.GetSum().GetDataPoints() {
					total += int(point.GetAsDouble())
				}
				for _, point := range metric.GetHistogram().GetDataPoints() {
					total += int(point.GetCount())
				}
			}
		}
	}
	return total
}

func (r *receiver) received() []*trace.Span {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.spans
}
