package control

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	upkeepInterval = 250 * time.Millisecond
	// Every sidecar steps in this often, later in a larger pool, in case whoever
	// drives a change has died.
	stepInInterval  = time.Second
	stepInPerMember = 500 * time.Millisecond
	repairInterval  = time.Second
	// SurveyInterval is how often a sidecar does the chores that nothing waits for.
	SurveyInterval = 30 * time.Second
	// A survey checks this many writers, so that dead ones do not pile up.
	writersPerSurvey = 8
	// It asks the broker about this many queues, in rotation, so that its cost does not grow with their number.
	queuesPerSurvey = 16
)

// advanceChanges works on the queues that are damaged, driven, or due for this member to step in.
func (v *VHost) advanceChanges() {
	if v.Log.Health() != nil {
		return
	}
	for _, q := range v.All() {
		if time.Now().After(q.repairAt) && q.Damaged.CompareAndSwap(true, false) {
			v.Try("declare missing shards again", q.repair)
			q.repairAt = time.Now().Add(repairInterval)
		}
		stepsIn := q.stepIn.Swap(false)
		if l := q.Layout(); (stepsIn || q.driven.Load()) && (l.Swap != nil || l.Old != nil) {
			q.try("replace an inlet", &q.swap)
			q.try("advance a layout change", &q.change)
		}
		if stepsIn || q.driven.Load() {
			q.try("end a side queue", &q.sides)
		}
	}
}

// repair reads the log first, since it may be the pool itself that deleted something.
func (q *Queue) repair(ctx context.Context) error {
	q.restoring.start(q, func() {
		q.VHost.Try("declare the real queue again", func(ctx context.Context) error {
			ctx, cancel := wait.Either(ctx, q.Ctx)
			defer cancel()
			return inlet.RestoreRealQueue(ctx, q.Queue)
		})
	})
	if err := q.VHost.Log.Sync(ctx); err != nil || q.Ctx.Err() != nil {
		return err
	}
	return q.Control.run(ctx, q, reconcile.Repair(q.Layout()))
}

// Serve starts the work that a sidecar does for the whole pool, and a command does not.
func (v *VHost) Serve() {
	v.Bindings.Start()
	v.Tasks.Go(v.DeadQueue().Tend)
	v.Tasks.Go(v.answerInquiries)
	v.Tasks.Go(v.watchForOrphans)
	v.Tasks.Go(func() {
		v.Settings.Follow(func() (queues []*sharded.Queue) {
			for _, q := range v.All() {
				queues = append(queues, q.Queue)
			}
			return queues
		})
	})
	u := &upkeep{VHost: v, surveyAt: time.Now().Add(stepInInterval)}
	v.Tasks.Go(func() { wait.Repeat(v.Ctx, nil, upkeepInterval, u.step) })
}

type upkeep struct {
	*VHost
	stepInAt, surveyAt time.Time
	// surveyed names the last queue that a survey asked the broker about.
	surveyed string
}

func (u *upkeep) step() {
	if u.Log.Health() != nil {
		return
	}
	now := time.Now()
	stepsIn := now.After(u.stepInAt)
	for _, q := range u.All() {
		q.stepIn.CompareAndSwap(false, stepsIn)
		q.watch()
	}
	if stepsIn {
		u.stepInAt = now.Add(stepInInterval + rand.N(time.Duration(u.Peers.Size())*stepInPerMember))
		u.Upkeep.Raise()
		u.Try("remove old shards", u.Sweep)
	}
	if now.After(u.surveyAt) {
		u.surveyAt = now.Add(SurveyInterval)
		u.Try("survey the vhost", u.survey)
	}
}

// watch does what every sidecar does for a queue, whoever drives its changes.
func (q *Queue) watch() {
	if l := q.Layout(); l != q.reviewed {
		q.reviewed = l
		q.try("review the settings", reconcile.Review(l, q.VHost.Policy(l.Kind, l.Name)))
	}
	q.Publishing.ReviewKeys()
	if q.Publishing.Room.Full() {
		q.VHost.Try("count the shards' messages", q.Publishing.Room.Count)
	}
	if !q.VHost.Stopping.Load() {
		q.try("follow the consumers that bypass the sidecars", &q.takeOver)
		q.try("renew the shards", &q.renewal)
	}
}

func (u *upkeep) survey(ctx context.Context) error {
	var failures []error
	catchUp := sync.OnceValue(func() error { return u.Log.Sync(ctx) })
	for _, q := range u.nextToSurvey() {
		q.Consumers.PlanVisit()
		if q.Layout().Kind == routing.KindExchange && catchUp() == nil {
			failures = append(failures, inlet.Rebind(ctx, q.Queue), q.addPluginShards(ctx))
		}
		failures = append(failures, u.run(ctx, q, &reconcile.Retention{MaxAge: q.ShardPolicies.Load().MaxAge}), u.run(ctx, q, &reconcile.Rollover{}))
	}
	if !u.Log.Blocked() {
		suspects := slices.DeleteFunc(slices.Clone(u.State().Writers), u.Peers.KnowsWriter)
		rand.Shuffle(len(suspects), func(i, j int) { suspects[i], suspects[j] = suspects[j], suspects[i] })
		failures = append(failures, u.run(ctx, nil, reconcile.Tidy(u.view(nil))),
			u.run(ctx, nil, reconcile.DropDead(suspects[:min(len(suspects), writersPerSurvey)])))
	}
	return errors.Join(failures...)
}

// nextToSurvey leaves out the queues about which there is nothing to ask.
func (u *upkeep) nextToSurvey() []*Queue {
	queues := slices.DeleteFunc(u.All(), func(q *Queue) bool {
		l := q.Layout()
		return l.Kind != routing.KindExchange && !l.HasStream() && len(l.Streams()) == 0
	})
	slices.SortFunc(queues, func(a, b *Queue) int { return cmp.Compare(a.Name, b.Name) })
	first := max(0, slices.IndexFunc(queues, func(q *Queue) bool { return q.Name > u.surveyed }))
	queues = slices.Concat(queues[first:], queues[:first])[:min(len(queues), queuesPerSurvey)]
	if len(queues) > 0 {
		u.surveyed = queues[len(queues)-1].Name
	}
	return queues
}

// addPluginShards follows the sharding plugin, which makes queues when a node
// joins or its policy is raised.
func (q *Queue) addPluginShards(ctx context.Context) error {
	v, l := q.VHost, q.Layout()
	if len(l.PluginQueues()) == 0 || v.Management.IfReachable(ctx) == nil {
		return nil
	}
	found, err := v.Management.PluginShards(ctx, v.Name, q.Name)
	if err != nil {
		return err
	}
	return q.Control.run(ctx, q, reconcile.AddPluginQueues(l, found))
}
