package settings

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// Interval is how often the broker's policies are read.
const Interval = 5 * time.Second

// onShards is what the broker's policies do to a generation's own shards.
type onShards struct {
	sharded.ShardPolicies
	inForce []management.Policy
}

func policiesOn(g *routing.Generation, policies []management.Policy) (*onShards, error) {
	if g.Traits().External {
		policies = nil
	}
	inForce, err := management.InForce(policies, g.ShardName(0), string(g.Backend))
	if err != nil {
		return nil, err
	}
	arguments, err := management.Effective(inForce, g.ShardName(0), string(g.Backend), nil)
	// The broker has refused a policy whose age cannot be read.
	maxAge, _ := routing.ParseAge(arguments.Text("x-max-age"))
	return &onShards{sharded.ShardPolicies{Settings: layout.SettingsOf(arguments), MaxAge: maxAge}, inForce}, err
}

// conflict names a policy that would remove messages from the shards which the
// queue itself would keep. Length and delivery limits can be withstood; these cannot.
func (s *onShards) conflict(spec *layout.Spec) error {
	queue := layout.SettingsOf(spec.Arguments)
	for _, c := range []struct {
		key          string
		shards, want time.Duration
	}{{"message-ttl", s.TTL, queue.TTL}, {"expires", s.Expires, queue.Expires}} {
		if layout.Lower(c.shards, c.want) == c.want {
			continue
		}
		at := slices.IndexFunc(s.inForce, func(p management.Policy) bool { return p.Definition[c.key] == float64(c.shards.Milliseconds()) })
		return &sharded.Refusal{Summary: fmt.Sprintf("a broker policy's %s would remove messages from the shards that the queue would keep: "+
			`keep it off ^shardproxy\. or use backend stream. The policy is %q`, c.key, s.inForce[max(0, at)].Name)}
	}
	return nil
}

// CheckPolicies refuses a generation that the broker's policies would harm, as far as those are known.
func (r *Reader) CheckPolicies(ctx context.Context, spec *layout.Spec) error {
	// When the policies cannot be read, there are none to go by.
	policies, _ := r.brokerPolicies(ctx)
	shards, err := policiesOn(&spec.Generation, policies)
	if err != nil {
		return err
	}
	return shards.conflict(spec)
}

// OnShards returns what the broker's policies would set on a generation's shards, if they can be read.
func (r *Reader) OnShards(ctx context.Context, g *routing.Generation) (layout.Settings, error) {
	policies, err := r.brokerPolicies(ctx)
	if err != nil {
		return layout.Settings{}, err
	}
	shards, err := policiesOn(g, policies)
	if err != nil {
		return layout.Settings{}, err
	}
	return shards.Settings, nil
}

// Current returns the layout's spec with the queue's settings as the management API has them now.
func (r *Reader) Current(ctx context.Context, l *layout.Layout) (layout.Spec, error) {
	policies, err := r.brokerPolicies(ctx)
	if err != nil {
		return layout.Spec{}, err
	}
	return r.under(ctx, l, policies)
}

func (r *Reader) under(ctx context.Context, l *layout.Layout, policies []management.Policy) (layout.Spec, error) {
	spec := l.Spec
	found, err := r.askManagement(ctx, policies, l.Name, &spec)
	if err != nil || found.Declared == nil && l.Kind == routing.KindQueue {
		// A queue that somebody has just deleted has not lost its settings.
		return spec, err
	}
	spec.Unknown = false
	policy := r.vhost.Policy(l.Kind, l.Name)
	if policy != nil && policy.MaxDeliveries != l.MaxDeliveries {
		// A policy only seeds the first layout.
		policy = nil
	}
	return spec, r.apply(ctx, found, policy, &spec)
}

// Follow keeps the layouts' arguments in line with the broker's policies, until the vhost closes.
func (r *Reader) Follow(queues func() []*sharded.Queue) {
	type revision struct {
		generation string
		number     int
	}
	var last []management.Policy
	// followed holds the revision of each queue that is in line with those policies.
	var followed map[*sharded.Queue]revision
	v := r.vhost
	wait.Repeat(v.Ctx, v.SettingsDue, Interval, func() {
		all := queues()
		if len(all) == 0 || v.Log.Health() != nil {
			return
		}
		ctx, cancel := context.WithTimeout(v.Ctx, sharded.CallTimeout)
		defer cancel()
		policies, unreadable := r.brokerPolicies(ctx)
		if unreadable != nil {
			return
		}
		before := followed
		if !reflect.DeepEqual(policies, last) {
			before = nil
		}
		last, followed = policies, map[*sharded.Queue]revision{}
		for _, q := range all {
			l, stale := q.Layout(), q.SettingsStale.Swap(false)
			now := revision{l.Generation.ID, l.Revision}
			var err error
			if stale || before[q] != now {
				err = r.follow(ctx, q, l, policies)
			}
			v.Warn("follow the broker's policies", err)
			if err == nil {
				followed[q] = now
			}
		}
	})
}

func (r *Reader) follow(ctx context.Context, q *sharded.Queue, l *layout.Layout, policies []management.Policy) error {
	spec, err := r.under(ctx, l, policies)
	if err != nil {
		return err
	}
	shards, err := policiesOn(&l.Generation, policies)
	if err != nil {
		return err
	}
	q.ShardPolicies.Store(&shards.ShardPolicies)
	if refusal := shards.conflict(&spec); refusal != nil {
		q.Raise(status.PolicyConflict, refusal.Error(), "until then, what it expires is put back into the shards, out of order")
	} else {
		q.Resolve(status.PolicyConflict)
	}
	// The arguments are the only record of the limits that such shards were given, until they are renewed.
	if layout.SameSettings(&l.Spec, &spec) || l.HasLimitsInShards() {
		return nil
	}
	if r.vhost.Log.Blocked() {
		return controllog.ErrBlocked
	}
	err = r.vhost.Log.Append(ctx, layout.Amend{Queue: q.Name, Spec: &spec})
	if err == nil {
		q.Say(slog.LevelInfo, "following a change of the queue's settings on the broker")
	}
	return err
}
