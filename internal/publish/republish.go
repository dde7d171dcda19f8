package publish

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

var (
	// ErrNoShards reports that the broker itself routes to the queue at present.
	ErrNoShards = errors.New("the queue has no shards of shardproxy's to publish to")
	// ErrNotSent is the verdict on a message that an earlier failure held back.
	ErrNotSent = errors.New("the message was not sent")
)

// Republish sends messages through the hash with the sidecar's account, in order and as
// they were first published. It returns the broker's verdict on each, and the first failure.
func (q *Queue) Republish(ctx context.Context, messages []backend.Delivery) (verdicts []error, err error) {
	pipeline := q.NewPipeline(ctx, wait.NewSignal())
	pipeline.probes = true
	for pipeline.Err() == nil && !pipeline.Send(messages) {
	}
	verdicts, err = pipeline.Finish()
	if verdicts == nil {
		verdicts = notSent(len(messages))
	}
	return verdicts, err
}

// Republish is Queue.Republish by this route, which need not be the current one.
func (r *Route) Republish(ctx context.Context, messages []backend.Delivery) error {
	pipeline := r.Queue.NewPipeline(ctx, wait.NewSignal())
	pipeline.route, pipeline.probes = r, true
	r.holds.Add(1)
	pipeline.start(messages)
	_, err := pipeline.Finish()
	return err
}

func notSent(count int) []error { return slices.Repeat([]error{ErrNotSent}, count) }

// parcel is a message that is ready for its shard.
type parcel struct {
	wire.Message
	properties   wire.Properties
	index, shard int
}

// prepare puts the first message of each shard into a wave of its own, if it is to probe. A shard
// whose one node is down nacks at once, and may be back in time to take a later message.
func (r *Route) prepare(messages []backend.Delivery, probe bool, fail func(error)) (waves [2][]*parcel) {
	carrier, traits, tried := r.Queue.Carrier(), r.Generation.Traits(), map[int]bool{}
	parcels := make([]parcel, 0, len(messages))
	for i := range messages {
		m := &messages[i]
		parcels = append(parcels, parcel{Message: m.Message, index: i})
		p := &parcels[i]
		if err := wire.ParseProperties(p.Properties, &p.properties); err != nil {
			fail(err)
			break
		}
		p.shard = r.Shard(r.Key(&p.Message, &p.properties))
		// A stream keeps all the rest by itself, where native readers can see it.
		wrapped := !traits.Positions || m.Redelivered
		if wrapped {
			carrier.Rewrap(&p.Message, &p.properties, m.Redelivered)
		}
		r.stamp(&p.properties, m.Expiry, time.Now())
		if wrapped || m.Expiry.At != 0 {
			p.Properties = p.properties.Append(nil)
		}
		if probe && traits.SingleNode && !tried[p.shard] {
			waves[0], tried[p.shard] = append(waves[0], p), true
		} else {
			waves[1] = append(waves[1], p)
		}
	}
	return waves
}

// write hands a parcel to the writer. With an error, the confirmer is not called.
func (p *parcel) write(ctx context.Context, writer backend.Writer, to backend.Confirmer) error {
	err := writer.Write(ctx, p.shard, &p.Message, &p.properties, to, uint64(p.index))
	if !errors.Is(err, amqpconn.ErrUnfit) {
		return err
	}
	// Headers that fill a frame leave no room for ours, and must not block the inlet.
	origin.Unstamp(&p.properties)
	origin.Strip(&p.properties)
	p.Properties = p.properties.Append(nil)
	return writer.Write(ctx, p.shard, &p.Message, &p.properties, to, uint64(p.index))
}
