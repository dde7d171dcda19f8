package reconcile

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// ProposalLifetime is how long a member gets to open what it has proposed.
const ProposalLifetime = 10 * time.Minute

// Sweep removes from the broker what the control log has given up.
func Sweep(state *layout.State) (script Script) {
	for _, g := range state.Discarded {
		script = append(script, DeleteShards{&g}, Append{layout.Swept{Generation: g.ID}})
	}
	return append(script, sweepSides(state)...)
}

// Repair declares again what somebody has deleted.
func Repair(l *layout.Layout) Script {
	script := Script{MakeShards{&l.Generation, l.Arguments, true}}
	for _, old := range l.Olds() {
		// A fenced writer finds the exchanges missing, and must not have them back.
		publishedTo := len(old.Writers) > 0 || l.Unsharding()
		if publishedTo && isMadeAgain(old) {
			script = append(script, makeAgain(old))
		}
	}
	return append(script, BindInlets{})
}

// DropDead removes those of these writers that have died, so that they do not pile up in the log.
// One that a change waits for is left to that change, which fences it.
type DropDead []string

// Step implements Planner.
func (writers DropDead) Step(v View, seen Observation) []Action {
	if seen == nil && len(writers) > 0 {
		return []Action{CheckWriters{writers}}
	}
	dead, _ := seen.(DeadWriters)
	for _, l := range v.State.Layouts {
		dead = slices.DeleteFunc(dead, func(writer string) bool { return slices.Contains(l.AwaitedWriters(), writer) })
	}
	return dropWriters(dead)
}

// Tidy removes the proposals and the notes that members have left behind.
func Tidy(v View) (script Script) {
	for _, p := range v.State.Proposals {
		if v.Now.Sub(p.At) > ProposalLifetime {
			script = append(script, Append{layout.Abandon{Generation: p.Spec.Generation.ID}})
		}
	}
	for _, key := range v.State.OrphanNotes() {
		script = append(script, Append{layout.Note{Key: key}})
	}
	return script
}

// AddPluginQueues has the layout cover those of the sharding plugin's queues that are new to it.
func AddPluginQueues(l *layout.Layout, found []string) Script {
	spec, g := l.Spec, &l.Generation
	added := slices.DeleteFunc(found, func(queue string) bool { return slices.Contains(l.PluginQueues(), queue) })
	if g.Traits().Plugin {
		spec.Generation.Queues, spec.Generation.Shards = slices.Concat(g.Queues, added), g.Shards+len(added)
	} else {
		spec.Inlets = slices.Concat(l.Inlets, added)
	}
	if len(added) == 0 || spec.Generation.Validate() != nil {
		return nil
	}
	return Script{Append{layout.Amend{Queue: l.Name, Spec: &spec}}}
}

// Review tells the operator where a layout may not be what was meant. The policy may be nil.
func Review(l *layout.Layout, policy *routing.Policy) Script {
	unknown := Report{Code: status.SettingsUnknown}
	if l.Unknown && !l.Generation.Traits().External {
		unknown.Cause = "the broker's policies on this name cannot be read, so a TTL or a length limit set that way holds only for messages in the real queue"
		unknown.Remedy = "set `management`, or give the policy `arguments` ({} if there are none) and run `shardproxy reshard` on the queue"
	}
	script := Script{unknown, Report{status.PolicyDiffers, l.Difference(policy),
		"the control log rules: change the layout with `shardproxy reshard` or `migrate`, or bring the policy up to date"}}
	switch {
	case l.AwaitsTakeOver():
		return append(script, Report{status.DirectConsumers, "the queue is not sharded while it has consumers that bypass the sidecars, so keys keep no order",
			"point them at a sidecar; the take-over follows when they have left and an app consumes through a sidecar"})
	case l.Old != nil, l.Unsharded():
		return append(script, Report{Code: status.DirectConsumers})
	}
	return script
}
