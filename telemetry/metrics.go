package telemetry

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/shardproxy/shardproxy/internal/status"
)

// instruments collects what one callback has to be registered for.
type instruments struct {
	meter metric.Meter
	all   []metric.Observable
	err   error
}

// recorder observes a set of metrics of one part of a report.
type recorder[T any] func(o metric.Observer, part *T, labels ...[]attribute.KeyValue)

func newRecorder[T any](in *instruments, metrics []reportMetric[T]) recorder[T] {
	made := make([]metric.Float64Observable, len(metrics))
	for i, r := range metrics {
		var err error
		if unit, help := metric.WithUnit(r.unit), metric.WithDescription(r.help); r.kind == counter {
			made[i], err = in.meter.Float64ObservableCounter(r.name, unit, help)
		} else {
			made[i], err = in.meter.Float64ObservableGauge(r.name, unit, help)
		}
		in.all, in.err = append(in.all, made[i]), errors.Join(in.err, err)
	}
	return func(o metric.Observer, part *T, labels ...[]attribute.KeyValue) {
		set := metric.WithAttributeSet(attribute.NewSet(slices.Concat(labels...)...))
		for i, r := range metrics {
			if value := r.value(part); value >= 0 {
				o.ObserveFloat64(made[i], value, set)
			}
		}
	}
}

type recorders struct {
	member                recorder[status.Report]
	problem               recorder[int]
	queueProblem          recorder[status.Problem]
	queue                 recorder[status.QueueReport]
	shard, sent, consumed recorder[status.ShardReport]
}

// observeReports takes one report for each collection, so the data path pays
// nothing between them.
func observeReports(meter metric.Meter, local func() status.Report) error {
	in := &instruments{meter: meter}
	record := recorders{
		member: newRecorder(in, memberMetrics), problem: newRecorder(in, problemMetrics), queueProblem: newRecorder(in, queueProblemMetrics),
		queue: newRecorder(in, queueMetrics), shard: newRecorder(in, shardMetrics),
		sent: newRecorder(in, sentMetrics), consumed: newRecorder(in, consumedMetrics),
	}
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		record.report(o, local())
		return nil
	}, in.all...)
	return errors.Join(in.err, err)
}

func (r recorders) report(o metric.Observer, report status.Report) {
	r.member(o, &report)
	problems := map[string]int{}
	for _, problem := range report.Problems {
		problems[problem.Code]++
		if problem.Queue != "" {
			r.queueProblem(o, &problem, []attribute.KeyValue{text("vhost", problem.VHost), text("queue", problem.Queue), text("code", problem.Code)})
		}
	}
	for code, count := range problems {
		r.problem(o, &count, []attribute.KeyValue{text("code", code)})
	}
	for i := range report.Queues {
		r.queueAndShards(o, &report.Queues[i])
	}
}

func (r recorders) queueAndShards(o metric.Observer, q *status.QueueReport) {
	labels := []attribute.KeyValue{text("vhost", q.VHost), text("queue", q.Name)}
	sent, consumed := publishing.attributes(q.Name), delivering.attributes(q.Name)
	if q.Group != "" {
		labels = append(labels, text("group", q.Group))
		consumed = append(consumed, text("messaging.consumer.group.name", q.Group))
	}
	r.queue(o, q, labels)
	for _, generation := range q.Places() {
		for i := range generation.Shards {
			shard := &generation.Shards[i]
			place := slices.Concat(labels, []attribute.KeyValue{text("generation", generation.ID), attribute.String("shard", strconv.Itoa(i))})
			r.shard(o, shard, place)
			place = append(place, partition(i))
			r.sent(o, shard, place, sent)
			r.consumed(o, shard, place, consumed)
		}
	}
}

func confirmLatency(meter metric.Meter) (func(vhost, queue string, took time.Duration), error) {
	histogram, err := meter.Float64Histogram("messaging.client.operation.duration",
		metric.WithUnit("s"), metric.WithDescription("Time from a publish to the broker's confirm, for a sample of publishes."),
		// The conventions' buckets, and three below them: most confirms take under 5 ms.
		metric.WithExplicitBucketBoundaries(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10))
	return func(vhost, queue string, took time.Duration) {
		labels := append(publishing.attributes(queue), text("vhost", vhost), text("queue", queue))
		histogram.Record(context.Background(), took.Seconds(), metric.WithAttributeSet(attribute.NewSet(labels...)))
	}, err
}
