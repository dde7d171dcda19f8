package settings

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// UsualConsumerTimeout is the broker's default.
	UsualConsumerTimeout = 30 * time.Minute
	// featureMemory is how long an answer about the broker's features is used again.
	featureMemory = time.Minute
)

// ConsumerTimeout is how long an app may hold a delivery of a queue, or 0 when no limit is known.
func (r *Reader) ConsumerTimeout(q *sharded.Queue) time.Duration {
	version := r.vhost.Topology.LastVersion()
	switch own := q.Settings().ConsumerTimeout; {
	case version.AtLeast(4, 3) && q.Layout().QueueType() != routing.QuorumQueue:
		return 0
	case own != layout.Unlimited:
		return max(own, time.Millisecond)
	case version.AtLeast(4, 3):
		return UsualConsumerTimeout
	}
	return time.Duration(r.consumerTimeout.Load())
}

// LearnConsumerTimeout starts to find the broker's own consumer_timeout, which no API shows.
// It takes as long as that timeout, so it must be called before the first app consumes.
func (r *Reader) LearnConsumerTimeout() {
	v := r.vhost
	learn := func() {
		for !v.Topology.LastVersion().AtLeast(4, 3) {
			timeout, err := v.Topology.ConsumerTimeout(v.Ctx, controllog.Name)
			if err == nil {
				r.consumerTimeout.Store(int64(r.withoutPolicy(timeout)))
			}
			if err == nil || !wait.Sleep(v.Ctx, time.Second) {
				return
			}
		}
	}
	r.learning.Do(func() { v.Tasks.Go(learn) })
}

// withoutPolicy guards against having measured a policy on the control log, which need not be the queue's.
func (r *Reader) withoutPolicy(measured time.Duration) time.Duration {
	// When the policies cannot be read, there are none to go by.
	policies, _ := r.brokerPolicies(r.vhost.Ctx)
	arguments, _ := management.Effective(policies, controllog.Name, string(routing.StreamQueue), nil)
	if layout.SettingsOf(arguments).ConsumerTimeout != layout.Unlimited {
		return UsualConsumerTimeout
	}
	return measured
}

// PermitsGlobalQos reports whether the broker honours a channel's shared prefetch.
func (r *Reader) PermitsGlobalQos(ctx context.Context) (bool, error) {
	// Each asking leaves an error in the broker's log, and the answer changes only with an upgrade.
	return r.globalQos.get("", 24*time.Hour, func() (bool, error) { return r.vhost.Topology.PermitsGlobalQos(ctx, controllog.Name) })
}

// HasExchangeType reports whether the broker knows a type of exchange.
func (r *Reader) HasExchangeType(ctx context.Context, kind string) (bool, error) {
	return r.exchangeTypes.get(kind, featureMemory, func() (bool, error) { return r.vhost.Topology.HasExchangeType(ctx, kind) })
}

// MayClaim reports whether the sidecar's account may publish with this user_id, which may be nil.
func (r *Reader) MayClaim(ctx context.Context, user []byte) bool {
	if user == nil {
		return false
	}
	may, _ := r.claimable.get(string(user), Interval, func() (bool, error) {
		return r.vhost.Topology.MayPublishAs(ctx, string(user), controllog.Name), nil
	})
	return may
}

// DeadLettersOf is nil when a queue has no dead-letter exchange, or that cannot be found out.
func (r *Reader) DeadLettersOf(ctx context.Context, queue string) *layout.DeadLetters {
	if l := r.vhost.State().Layouts[queue]; l != nil {
		return layout.SettingsOf(l.Arguments).DeadLetters
	}
	to, _ := r.deadLetters.get(queue, Interval, func() (*layout.DeadLetters, error) {
		var found management.Queue
		if client := r.vhost.Management.IfReachable(ctx); client != nil {
			// After a failure there are no arguments.
			found, _ = client.QueueSettings(ctx, r.vhost.Name, queue)
		}
		return layout.SettingsOf(found.Arguments).DeadLetters, nil
	})
	return to
}
