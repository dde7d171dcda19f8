package advise

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
)

// Watching says when Watch stops.
type Watching struct {
	Messages int
	Duration time.Duration
	// Started is called once copies can arrive.
	Started func()
}

// Traffic is a sample of a queue's messages.
type Traffic struct {
	VHost    string
	Messages []wire.Message
	// Live is nil for samples from a file.
	Live *Live
	// Notes say what the sample lacks.
	Notes []string
}

// Live is what the broker showed of the queue.
type Live struct {
	Seconds   float64 `json:"seconds"`
	PerSecond float64 `json:"per_second"`
	Consumers int     `json:"consumers"`
	// Backlog counts ready and unacked messages at the end. It is null if the broker cannot tell,
	// as for a stream, or for a queue that is sharded already.
	Backlog *int `json:"backlog"`

	arguments wire.Table
	// exchanges are the bound ones through which messages came.
	exchanges []string
}

// Watch copies a queue's new messages for a while. It never consumes from the queue: that would
// flag its messages as redelivered, count against their delivery limit, and could reorder them.
func Watch(ctx context.Context, cfg *config.Config, queue string, w Watching) (*Traffic, error) {
	vhost := cfg.Brokers[0].VHost
	api := management.New(cfg).IfReachable(ctx)
	if api == nil {
		return nil, errors.New("only the management API lists the queue's bindings, and it is off or does not answer; give --management, or --sample")
	}
	settings, err := api.QueueSettings(ctx, vhost, queue)
	if err != nil {
		return nil, err
	}
	if !settings.Exists {
		return nil, fmt.Errorf("vhost %q has no queue %q", vhost, queue)
	}
	t := &tap{queue: queue, limit: w.Messages, full: make(chan struct{}), traced: []string{""}}
	if err := t.plan(ctx, api, vhost); err != nil {
		return nil, err
	}
	elapsed, err := t.run(ctx, cfg, w)
	if err != nil {
		return nil, err
	}
	unseen := fmt.Sprintf("What is published to the default exchange%s shows only while the firehose is on (rabbitmqctl trace_on), "+
		"and with read permission on %s.", t.otherTraced(), firehose)
	if len(t.messages) == 0 {
		return nil, fmt.Errorf("no message was seen in %s; try a longer --duration, or --sample.\n%s", w.Duration, unseen)
	}
	traffic := &Traffic{VHost: vhost, Messages: t.messages, Live: &Live{
		Seconds: elapsed.Seconds(), PerSecond: float64(len(t.messages)) / elapsed.Seconds(), arguments: settings.Arguments, exchanges: t.usedExchanges(),
	}}
	if !t.firehoseOn {
		traffic.Notes = append(traffic.Notes, unseen)
	}
	if reason := layout.WhyUnshardable(settings.Exclusive, settings.AutoDelete, settings.Arguments); reason != "" {
		traffic.Notes = append(traffic.Notes, fmt.Sprintf("As it is declared now, sidecars would leave the queue whole, because %s.", string(reason)))
	} else if settings.Type != "stream" {
		traffic.Live.count(ctx, cfg, api, queue)
	}
	return traffic, nil
}

// plan sorts the queue's bindings into those that can be copied, and those that only the firehose shows.
func (t *tap) plan(ctx context.Context, api *management.Client, vhost string) error {
	bindings, err := api.BindingsToQueue(ctx, vhost, t.queue)
	if err != nil {
		return err
	}
	copies := map[string]bool{}
	for _, binding := range bindings {
		if _, known := copies[binding.Source]; !known {
			exchange, err := api.Exchange(ctx, vhost, binding.Source)
			if err != nil {
				return err
			}
			copies[binding.Source] = copiesToAll(exchange)
		}
		if copies[binding.Source] {
			t.bindings = append(t.bindings, binding)
		} else if !slices.Contains(t.traced, binding.Source) {
			t.traced = append(t.traced, binding.Source)
		}
	}
	return nil
}

// copiesToAll is false for a hashing exchange, and any unknown one, where another binding could take a share of the messages.
func copiesToAll(exchange management.Exchange) bool {
	kind := exchange.Type
	if kind == "x-delayed-message" {
		kind = exchange.Arguments.Text("x-delayed-type")
	}
	return slices.Contains([]string{"direct", "fanout", "topic", "headers"}, kind)
}

func (t *tap) usedExchanges() []string {
	used := map[string]bool{}
	for _, m := range t.messages {
		if !used[m.Exchange] && slices.ContainsFunc(t.bindings, func(b management.Inbound) bool { return b.Source == m.Exchange }) {
			used[m.Exchange] = true
		}
	}
	return slices.Sorted(maps.Keys(used))
}

func (t *tap) otherTraced() string {
	if len(t.traced) == 1 {
		return ""
	}
	return fmt.Sprintf(" or to %q", t.traced[1:])
}

// count leaves the backlog unknown on any failure, since the keys can be rated without it.
func (l *Live) count(ctx context.Context, cfg *config.Config, api *management.Client, queue string) {
	const patience = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	vhost := cfg.Brokers[0].VHost
	connection, err := cfg.Dialer().Connect(ctx, vhost, "command")
	if err != nil {
		return
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Abort)()
	shown, inspectErr := connection.Inspect(queue)
	unacked, countErr := api.Unacked(ctx, vhost, queue)
	// The real queue of a sharded one is only its inlet, and is nearly always empty.
	state, logErr := controllog.Peek(ctx, connection)
	if cmp.Or(inspectErr, countErr, logErr) != nil || state.Layouts[queue] != nil && !state.Layouts[queue].Unsharded() {
		return
	}
	l.Consumers = shown.Consumers
	if unacked != nil {
		l.Backlog = new(shown.Messages + *unacked)
	}
}
