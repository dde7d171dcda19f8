package engine

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// policyInterval is how often the broker's policies are read.
const policyInterval = 5 * time.Second

// shardPolicies is what the broker's policies do to a generation's own shards.
// Catch-all policies match their names, whether or not they match the queue's.
type shardPolicies struct {
	layout.Settings
	maxAge  time.Duration
	inForce []management.Policy
}

func noShardPolicies() *shardPolicies { return &shardPolicies{Settings: layout.SettingsOf(nil)} }

func policiesOn(g *routing.Generation, policies []management.Policy) (*shardPolicies, error) {
	if g.Backend.Borrowed() {
		return noShardPolicies(), nil
	}
	inForce, err := management.InForce(policies, g.ShardName(0), string(g.Backend))
	if err != nil {
		return nil, err
	}
	arguments, err := management.Effective(inForce, g.ShardName(0), string(g.Backend), nil)
	// The broker has refused a policy whose age cannot be read.
	maxAge, _ := routing.ParseAge(arguments.Text("x-max-age"))
	return &shardPolicies{Settings: layout.SettingsOf(arguments), maxAge: maxAge, inForce: inForce}, err
}

// conflict names a policy that would remove messages from the shards which the
// queue itself would keep. Length and delivery limits can be withstood; these cannot.
func (s *shardPolicies) conflict(queue *layout.Settings) *Refusal {
	for _, c := range []struct {
		key          string
		shards, want time.Duration
	}{{"message-ttl", s.TTL, queue.TTL}, {"expires", s.Expires, queue.Expires}} {
		if layout.Lower(c.shards, c.want) == c.want {
			continue
		}
		at := slices.IndexFunc(s.inForce, func(p management.Policy) bool { return p.Definition[c.key] == float64(c.shards.Milliseconds()) })
		return &Refusal{Summary: fmt.Sprintf("a broker policy's %s would remove messages from the shards that the queue would keep: "+
			`keep it off ^shardproxy\. or use backend stream. The policy is %q`, c.key, s.inForce[max(0, at)].Name)}
	}
	return nil
}

// checkPolicies refuses a generation that the broker's policies would harm, as far as those are known.
func (v *VHost) checkPolicies(ctx context.Context, spec *layout.Spec) error {
	policies, unreadable := v.brokerPolicies(ctx)
	if unreadable != nil {
		return nil
	}
	shards, err := policiesOn(&spec.Generation, policies)
	if err != nil {
		return err
	}
	if refusal := shards.conflict(new(layout.SettingsOf(spec.Arguments))); refusal != nil {
		return refusal
	}
	return nil
}

// needsGuard reports whether a delivery limit would apply to new quorum shards.
func (v *VHost) needsGuard(ctx context.Context, queue string, g *routing.Generation) bool {
	if policies, unreadable := v.brokerPolicies(ctx); unreadable == nil {
		shards, err := policiesOn(g, policies)
		return err != nil || shards.DeliveryLimit != layout.Unlimited
	}
	q := v.Queue(queue)
	return q != nil && (q.Layout().Generation.Has(routing.MarkGuarded) || q.shardPolicies.Load().DeliveryLimit != layout.Unlimited)
}

// policyFollower keeps the layouts' arguments in line with the broker's policies.
type policyFollower struct {
	vhost    *VHost
	policies []management.Policy
	// followed holds the revision of each queue that is in line with those policies.
	followed map[*Queue]revision
}

type revision struct {
	generation string
	number     int
}

func (v *VHost) followPolicies() {
	f := &policyFollower{vhost: v}
	repeat(v.ctx, v.policiesDue, policyInterval, f.step)
}

func (f *policyFollower) step() {
	v, queues := f.vhost, f.vhost.view.Load().queues
	if len(queues) == 0 || v.log.Health() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(v.ctx, callTimeout)
	defer cancel()
	policies, unreadable := v.brokerPolicies(ctx)
	if unreadable != nil {
		return
	}
	before := f.followed
	if !reflect.DeepEqual(policies, f.policies) {
		before = nil
	}
	f.policies, f.followed = policies, map[*Queue]revision{}
	for _, q := range queues {
		l := q.Layout()
		now, doubted := revision{l.Generation.ID, l.Revision}, q.settingsDoubted.Swap(false)
		if doubted || before[q] != now {
			if err := q.follow(ctx, l, policies); err != nil {
				v.warn("follow the broker's policies", err)
				continue
			}
		}
		f.followed[q] = now
	}
}

// currentSpec is the layout's spec with the queue's settings as they are under these policies.
func (q *Queue) currentSpec(ctx context.Context, l *layout.Layout, policies []management.Policy) (layout.Spec, error) {
	v, spec := q.vhost, l.Spec
	found, err := v.askManagement(ctx, policies, q.name, &spec)
	if err != nil || found.declared == nil && l.Kind == routing.KindQueue {
		// A queue that somebody has just deleted has not lost its settings.
		return spec, err
	}
	spec.Unknown = false
	policy := v.Policy(l.Kind, q.name)
	if policy != nil && policy.MaxDeliveries != l.MaxDeliveries {
		// A policy only seeds the first layout.
		policy = nil
	}
	return spec, v.applySettings(ctx, found, policy, &spec)
}

func (q *Queue) follow(ctx context.Context, l *layout.Layout, policies []management.Policy) error {
	v := q.vhost
	spec, err := q.currentSpec(ctx, l, policies)
	if err != nil {
		return err
	}
	shards, err := policiesOn(&l.Generation, policies)
	if err != nil {
		return err
	}
	q.shardPolicies.Store(shards)
	if refusal := shards.conflict(new(layout.SettingsOf(spec.Arguments))); refusal != nil {
		v.raise(problemPolicyConflict, q.name, refusal.Summary, "until then, what it expires is put back into the shards, out of order")
	} else {
		v.resolve(problemPolicyConflict, q.name)
	}
	unchanged := layout.SameSettings(&l.Spec, &spec)
	// The arguments are the only record of what such shards were given, until they are renewed.
	if unchanged || l.HasLimitsInShards() {
		return nil
	}
	if v.log.Blocked() {
		return controllog.ErrBlocked
	}
	err = v.log.Append(ctx, layout.Amend{Queue: q.name, Spec: &spec})
	if err == nil {
		v.engine.logger.Info("following a change of the queue's settings on the broker", "vhost", v.name, "queue", q.name)
	}
	return err
}

// needsNewShards reports whether the shards can drop messages that new ones would not.
func (q *Queue) needsNewShards(l *layout.Layout) bool {
	g := &l.Generation
	unguarded := g.Backend == routing.Quorum && !g.Has(routing.MarkGuarded) && q.shardPolicies.Load().DeliveryLimit != layout.Unlimited
	return l.Old == nil && l.Swap == nil && (unguarded || l.HasLimitsInShards())
}

// renew moves the queue to new shards of the same shape. A mark asks for that kind of generation.
func (q *Queue) renew(ctx context.Context, l *layout.Layout, mark routing.Mark) error {
	spec, shape := l.Spec, l.Generation
	shape.ID = string(mark)
	var err error
	if spec.Generation, err = q.vhost.NewGeneration(ctx, q.name, "", shape); err != nil {
		return err
	}
	return q.vhost.Change(ctx, layout.Proposal{Queue: q.name, From: l.Generation.ID, Spec: spec})
}
