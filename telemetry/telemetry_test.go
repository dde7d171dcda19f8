package telemetry

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/goleak"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func start(t *testing.T, options Options) *Telemetry {
	t.Helper()
	t.Setenv("OTEL_SDK_DISABLED", "true")
	options.Admin = "127.0.0.1:0"
	started, err := Start(t.Context(), options)
	rig.Check(t, "starting", err)
	t.Cleanup(func() { rig.Check(t, "stopping", started.Shutdown(context.Background())) })
	return started
}

func expect(t *testing.T, served *Telemetry, method, path string, code int, texts ...string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, "http://"+served.Address()+path, nil)
	rig.Check(t, path, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	rig.Check(t, path, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	rig.Check(t, path, err)
	if response.StatusCode != code || response.Header.Get("Content-Security-Policy") != contentPolicy {
		t.Errorf("%s %s: %s, %v", method, path, response.Status, response.Header)
	}
	for _, text := range texts {
		if !strings.Contains(string(body), text) {
			t.Errorf("%s lacks %s in:\n%.4000s", path, text, body)
		}
	}
	return string(body)
}

func oneQueue(name string, shards []status.ShardReport) status.QueueReport {
	return status.QueueReport{VHost: "/", Name: name, Consumers: 1, Generations: []status.GenerationReport{{ID: "g", Shards: shards}}}
}

func TestEndpoints(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	var ready atomic.Bool
	served := start(t, Options{
		Local: func() status.Report {
			return status.Report{Member: "a", Ready: ready.Load(), Problems: []status.Problem{{Code: "broker-unreachable", Cause: "refused"}}}
		},
		Pool: func(context.Context) []status.Report { return []status.Report{{Member: "b"}} },
	})
	expect(t, served, "GET", "/healthz", 200)
	expect(t, served, "GET", "/readyz", 503, "broker-unreachable: refused\n")
	ready.Store(true)
	expect(t, served, "GET", "/readyz", 200)
	expect(t, served, "GET", "/status.json", 200, `"format":1`, `"name":"a"`, `"name":"b"`)
	expect(t, served, "GET", "/", 200, "<title>shardproxy")
	expect(t, served, "POST", "/status.json", 405)
	if served.Hooks().Tracer != nil {
		t.Error("there is a tracer although tracing is off")
	}
	if _, err := Start(t.Context(), Options{Admin: served.Address()}); err == nil || !strings.Contains(err.Error(), "--admin") {
		t.Errorf("a taken port gave %v", err)
	}
	rig.Check(t, "stopping", served.Shutdown(t.Context()))
}

func TestHealthFailsWhileTheDataPathIsStuck(t *testing.T) {
	var stuck atomic.Bool
	var hanging atomic.Int32
	freed := make(chan struct{})
	defer close(freed)
	served := start(t, Options{
		Local: func() status.Report {
			hanging.Add(1)
			<-freed
			return status.Report{}
		},
		Stuck: func() error {
			if stuck.Load() {
				return errors.New("a lock is held")
			}
			return nil
		},
	})
	expect(t, served, "GET", "/healthz", 200, "ok")
	stuck.Store(true)
	// Probes and watchers give up on a stuck sidecar, and come again.
	for _, path := range []string{"/readyz", "/status.json"} {
		for range maxAdminConnections {
			socket, err := net.Dial("tcp", served.Address())
			rig.Check(t, "connect", err)
			_, err = io.WriteString(socket, "GET "+path+" HTTP/1.1\r\nHost: localhost\r\n\r\n")
			rig.Check(t, "ask and leave", errors.Join(err, socket.Close()))
		}
	}
	rig.Eventually(t, "requests hang", func() bool { return hanging.Load() > 0 })
	expect(t, served, "GET", "/healthz", 503, "stuck: a lock is held")
	stuck.Store(false)
	expect(t, served, "GET", "/healthz", 200, "ok")
}

func TestStatusPrefersThePoolsReportOfThisMember(t *testing.T) {
	report := func(backlog int64) status.Report {
		return status.Report{Member: "a", Queues: []status.QueueReport{oneQueue("orders", []status.ShardReport{{Backlog: backlog}})}}
	}
	served := start(t, Options{
		Member: "a", Local: func() status.Report { return report(-1) },
		Pool: func(context.Context) []status.Report { return []status.Report{report(42)} },
	})
	expect(t, served, "GET", "/status.json", 200, `"backlog":42`)
}

func TestMetricsSurviveHostileNamesAndManyShards(t *testing.T) {
	shards := make([]status.ShardReport, 1024)
	shards[1023] = status.ShardReport{Role: status.RoleActive, Published: 7, Backlog: -1, Buffered: 2, Unacked: 3}
	queues := []status.QueueReport{oneQueue("a\"\n\\", shards), oneQueue("b\xff", shards), oneQueue("b\xfe", shards)}
	queues[0].HotKeys = []status.HotKey{{Key: "secret-key", Count: 1}}
	served := start(t, Options{Local: func() status.Report { return status.Report{Queues: queues} }})
	served.Hooks().ConfirmLatency("\xff", "b\xff", 1)
	body := expect(t, served, "GET", "/metrics", 200,
		`shardproxy_shard_published_total{generation="g",queue="a\"\n\\",shard="1023",vhost="/"} 7`,
		`shardproxy_shard_lag_messages{generation="g",queue="b\\xff",shard="1023",vhost="/"} 5`,
		`shardproxy_shard_reader_active{generation="g",queue="b\\xfe",shard="1023",vhost="/"} 1`,
		"messaging_client_operation_duration_seconds_count")
	for _, unwanted := range []string{"secret-key", "overflow", `backlog{generation="g",queue="b\\xff",shard="1023"`} {
		if strings.Contains(body, unwanted) {
			t.Errorf("/metrics has %s", unwanted)
		}
	}
}

func TestExportNeedsAnEndpoint(t *testing.T) {
	const endpoint = "EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for variables, want := range map[string]struct {
		transport transport
		fails     bool
	}{
		"":       {},
		endpoint: {transport: overHTTP},
		endpoint + "EXPORTER_OTLP_TRACES_PROTOCOL=grpc":     {transport: overGRPC},
		endpoint + "TRACES_EXPORTER=none":                   {},
		endpoint + "SDK_DISABLED=TRUE":                      {},
		endpoint + "TRACES_EXPORTER=zipkin":                 {fails: true},
		endpoint + "EXPORTER_OTLP_PROTOCOL=smoke":           {fails: true},
		"EXPORTER_OTLP_METRICS_ENDPOINT=http://127.0.0.1:1": {},
		"EXPORTER_OTLP_ENDPOINT=127.0.0.1:1":                {fails: true},
		"TRACES_EXPORTER=otlp":                              {fails: true},
	} {
		environment := map[string]string{}
		for variable := range strings.FieldsSeq(variables) {
			name, value, _ := strings.Cut(variable, "=")
			environment["OTEL_"+name] = value
		}
		got, err := chooseTransport("TRACES", func(name string) string { return environment[name] })
		if got != want.transport || (err != nil) != want.fails {
			t.Errorf("%s: got %v, %v", variables, got, err)
		}
	}
}

func TestOnlySampledContextsAreTraced(t *testing.T) {
	const parent = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-0"
	for header, want := range map[string]int{parent + "1": 3, parent + "0": 0, "junk": 0, "": 0} {
		recorded := tracetest.NewSpanRecorder()
		traced := tracer{sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorded)).Tracer(scope)}
		properties := wire.Properties{wire.Headers: wire.Table{}.Append("traceparent", wire.Value{Type: 'S', Data: []byte(header)})}
		at, message := observe.Place{Queue: "q\xff"}, &wire.Message{Properties: properties.Append(nil)}
		for _, span := range []observe.Span{traced.Publish(at, message), traced.Deliver(at, message)} {
			if span != nil {
				span.End("nack")
			}
		}
		if spans := recorded.Ended(); len(spans) != want {
			t.Errorf("%q gave %d spans, want %d", header, len(spans), want)
		} else if want > 0 && (spans[1].Name() != `publish q\xff` || spans[1].Status().Description == "") {
			t.Errorf("the nacked publish is %q, %v", spans[1].Name(), spans[1].Status())
		}
	}
}
