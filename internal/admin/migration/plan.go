package migration

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// Action is what a plan does to the layout.
type Action string

// The actions.
const (
	// ActionNone leaves the layout as it is.
	ActionNone Action = "none"
	// ActionAmend changes settings for which no message has to move.
	ActionAmend Action = "amend"
	// ActionChange opens a new generation.
	ActionChange Action = "change"
	// ActionFollow waits for the change that is under way, and ActionForce opens its gate first.
	ActionFollow Action = "follow"
	ActionForce  Action = "force"
	// ActionSupersede opens a new generation in place of the change that is under way.
	ActionSupersede Action = "supersede"
	// ActionCancel does so with the shape from before that change.
	ActionCancel Action = "cancel"
	// ActionAbandon calls off a change that has not opened yet.
	ActionAbandon Action = "abandon"
)

func (a Action) opens() bool { return a == ActionChange || a == ActionSupersede || a == ActionCancel }

// Plan says what a request will do. The names of new shards carry a random id,
// which differs from run to run.
type Plan struct {
	VHost  string `json:"vhost"`
	Queue  string `json:"queue"`
	Action Action `json:"action"`
	// Finish also removes what was kept for a way back.
	Finish bool  `json:"finish"`
	From   Shape `json:"from"`
	To     Shape `json:"to"`

	Made    []string `json:"made"`
	Removed []string `json:"removed"`
	Kept    []string `json:"kept"`
	// Backlog counts the old messages on the broker, without those in sidecars.
	Backlog int64   `json:"backlog"`
	Grants  []Grant `json:"grants"`
	// Meaning lists what will be different for apps and their messages.
	Meaning []string `json:"meaning"`

	proposal layout.Proposal
	// alsoSets is what the request adds to a change that is under way.
	alsoSets *Dispatch
}

// Shape is a generation as an operator sees it.
type Shape struct {
	Backend routing.Backend `json:"backend"`
	Shards  int             `json:"shards"`
	Weights []int           `json:"weights,omitempty"`
	Key     string          `json:"key"`
	// Stream is the super stream's name.
	Stream string `json:"stream,omitempty"`
}

// Grant is a permission that the new layout needs.
type Grant struct {
	// Account is "sidecar".
	Account string   `json:"account"`
	Rights  []string `json:"rights"`
	Pattern string   `json:"pattern"`
}

func shapeOf(g *routing.Generation) Shape {
	shape := Shape{Backend: g.Backend, Shards: g.Shards, Weights: g.Weights, Key: g.Key.String()}
	if g.Traits().Positions {
		shape.Stream = g.Base
	}
	return shape
}

// facts is what the broker said about a request.
type facts struct {
	// spec has the requested generation, named, and the settings as they are now.
	spec layout.Spec
	// same says that the current generation has the requested shape.
	same    bool
	backlog int64
	// capturedBy names a policy with which the sharding plugin would shard the new names.
	capturedBy string
	// strangers are bound to the plugin's exchange beside its queues.
	strangers     []string
	hasManagement bool
	// proposed says that shards are being made for a change that has not opened.
	proposed bool
	// olderSidecars says that some are of the first release. It is known only for a request that may need it.
	olderSidecars bool
}

// decide works out the plan, or says why the request is impossible.
func decide(l *layout.Layout, r *Request, f *facts) (*Plan, error) {
	p := &Plan{
		Queue: l.Name, Action: ActionNone, Finish: r.Finish, From: shapeOf(&l.Generation), To: shapeOf(&l.Generation),
		Made: []string{}, Removed: []string{}, Kept: []string{}, Grants: []Grant{}, Meaning: []string{},
		proposal: layout.Proposal{Queue: l.Name, From: l.Generation.ID, Spec: f.spec, Finer: r.Finer, Forced: r.Force},
	}
	var err error
	switch {
	case r.Cancel && f.same:
		if f.proposed {
			p.Action = ActionAbandon
		}
	case l.Old != nil && !f.same && (r.Supersede || r.Cancel):
		err = p.supersede(l, r, f)
	case l.Old != nil && !f.same:
		return nil, fmt.Errorf("%w, to %s; wait for it, replace it with --supersede, or undo it with `shardproxy cancel`", layout.ErrBusy, p.To)
	case l.Old != nil:
		p.follow(l, r, f)
	case !f.same, l.NeedsShardsFor(f.spec.Arguments), r.renews(&l.Generation):
		err = p.change(l, r, f)
	default:
		p.proposal.Spec.Generation = l.Generation
		learned := l.Unknown != f.spec.Unknown || layout.Inequivalent(l.PolicyArguments, f.spec.PolicyArguments) != ""
		p.Meaning = append(p.Meaning, settingsChanges(&l.Spec, &f.spec)...)
		if len(p.Meaning) > 0 || learned {
			p.Action = ActionAmend
		}
	}
	if err == nil && r.Finish {
		err = p.finish(l, f)
	}
	return p, err
}

func (p *Plan) follow(l *layout.Layout, r *Request, f *facts) {
	p.Action, p.From, p.Backlog = ActionFollow, shapeOf(&l.Old.Generation), f.backlog
	p.proposal.From, p.proposal.Spec = l.Previous().Generation.ID, l.Spec
	for _, old := range l.Olds() {
		p.leave(&old.Generation)
	}
	r.Dispatch.applyTo(&p.proposal.Spec)
	p.Meaning = append(p.Meaning, settingsChanges(&l.Spec, &p.proposal.Spec)...)
	if len(p.Meaning) > 0 {
		p.alsoSets = &r.Dispatch
	}
	if r.Force && !l.Previous().Forced {
		p.Action, p.Meaning = ActionForce, append(p.Meaning, forcedMeaning)
	}
}

func (p *Plan) supersede(l *layout.Layout, r *Request, f *facts) error {
	if f.olderSidecars {
		return errors.New("sidecars of the first release still run in this vhost, and can follow only one change at a time: upgrade them first")
	}
	for _, old := range l.Olds() {
		p.leave(&old.Generation)
	}
	if err := p.change(l, r, f); err != nil {
		return err
	}
	p.Action = ActionSupersede
	if r.Cancel {
		p.Action = ActionCancel
	}
	if !r.Force {
		p.Meaning = append(p.Meaning, supersededMeaning)
	}
	if !p.mayOpen(l) {
		p.Meaning = append(p.Meaning, deferredMeaning)
	}
	if target := reconcile.CancelTarget(l); r.Cancel && target.Traits().Positions && !target.Disposable() {
		p.Meaning = append(p.Meaning, fmt.Sprintf("stream: %q can be attached to again with --stream-name once it is drained", target.Base))
	}
	return nil
}

// mayOpen readies the proposal for the layout as it is now, and reports whether the change under way lets it open.
func (p *Plan) mayOpen(l *layout.Layout) bool {
	// The real queue takes an inlet's place by a swap, which no change may overlap.
	needsSwap := p.To.Backend.Traits().RealQueue && !l.HasRealQueue()
	ready := reconcile.Supersede(l, &p.proposal, p.Action == ActionCancel)
	return ready && (l.Old == nil || !needsSwap)
}

// swapped brings the plan past a swap that it has waited for. Any other
// amendment in the meantime still makes it stale.
func (p *Plan) swapped(l *layout.Layout) {
	spec := &p.proposal.Spec
	spec.Revision++
	if !spec.Generation.Traits().External {
		spec.Inlets = l.Inlets
	}
}

func (p *Plan) change(l *layout.Layout, r *Request, f *facts) error {
	spec := &p.proposal.Spec
	from, to := &l.Generation, &spec.Generation
	if err := checkChange(l, r, f); err != nil {
		return err
	}
	p.Action, p.To, p.Backlog = ActionChange, shapeOf(to), f.backlog
	switch {
	case to.Traits().Plugin:
		spec.Inlets = nil
	case to.Traits().RealQueue:
		spec.Inlets = to.Queues
		if !l.HasRealQueue() {
			p.Made, p.Removed = append(p.Made, l.Name), append(p.Removed, l.Inlets...)
		}
	case from.Traits().External:
		spec.Inlets = from.Queues
	}
	if !to.Traits().External && !to.Attached {
		p.Made = append(p.Made, to.ShardNames()...)
	}
	p.leave(from)
	p.Grants = append(p.Grants, grants(l, to)...)
	p.Meaning = append(p.Meaning, meaning(l, r, spec)...)
	return nil
}

func checkChange(l *layout.Layout, r *Request, f *facts) error {
	from, to := &l.Generation, &f.spec.Generation
	switch {
	case l.HasStream() && !to.Traits().Positions && len(l.Groups) > 1:
		return fmt.Errorf("the groups %q each read the whole stream, but a queue gives a message to one consumer only; "+
			"forget all but one with `shardproxy offsets forget NAME --group GROUP`", slices.Sorted(maps.Keys(l.Groups)))
	case r.Finer && from.Key.Equal(to.Key):
		return errors.New("--finer needs a new --key")
	case to.Traits().Positions && slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return g.Base == to.Base }):
		return fmt.Errorf("the queue is on super stream %q now, and a super stream cannot be changed; give another --stream-name", to.Base)
	case to.Traits().Positions && to.Base == l.Name:
		return errors.New("the super stream needs a name other than the queue's")
	case to.Attached && r.Shards > 0 && r.Shards != to.Shards:
		return fmt.Errorf("super stream %q exists with %d partitions, not %d", to.Base, to.Shards, r.Shards)
	case f.capturedBy != "":
		return fmt.Errorf("broker policy %q would have the sharding plugin shard %q too; "+
			"start its pattern with ^, and keep --stream-name outside it", f.capturedBy, to.Base)
	case to.Traits().RealQueue && !l.HasRealQueue() && !f.hasManagement:
		return errors.New("the queue's bindings must be moved, and only the management API lists them; give --management")
	}
	return nil
}

// leave lists what becomes of a drained generation.
func (p *Plan) leave(g *routing.Generation) {
	switch {
	case g.Traits().Positions && p.Finish:
		p.release(g)
	case g.Traits().Positions:
		p.Kept = append(p.Kept, g.Base)
	case g.Traits().Plugin && p.Finish, !g.Traits().External:
		p.Removed = append(p.Removed, g.ShardNames()...)
	default:
		p.Kept = append(p.Kept, g.ShardNames()...)
	}
}

func (p *Plan) release(g *routing.Generation) {
	if g.Disposable() && g.Base != p.To.Stream {
		p.Removed = append(p.Removed, g.ShardNames()...)
	} else {
		p.Kept = append(p.Kept, g.Base)
	}
}

func (p *Plan) finish(l *layout.Layout, f *facts) error {
	if p.To.Backend.Traits().Plugin {
		return errors.New("the sharding plugin still has the queue; move it with --to first")
	}
	for i := range l.Kept {
		p.release(&l.Kept[i])
	}
	plugins := l.PluginInlets()
	if len(plugins) == 0 && !p.From.Backend.Traits().Plugin {
		return nil
	}
	if !f.hasManagement {
		return errors.New("only the management API shows the sharding plugin's policy and bindings; give --management")
	}
	if len(f.strangers) > 0 {
		return fmt.Errorf("%q take a share of the exchange's messages, and would get copies of all; unbind them first", f.strangers)
	}
	p.Grants = append(p.Grants, Grant{"sidecar", allRights, "^(" + routing.PluginPrefix + ")?" + regexp.QuoteMeta(l.Name) + "( - .+)?$"})
	p.Made, p.Removed = append(p.Made, finalInlet(l)), append(p.Removed, plugins...)
	p.Meaning = append(p.Meaning, rebindingMeaning)
	if cmp.Or(l.ExchangeType, routing.ModulusHash) == routing.ModulusHash {
		p.Meaning = append(p.Meaning, fanoutMeaning)
	}
	return nil
}

// finalInlet replaces the plugin's queues. Every run must arrive at the same name.
func finalInlet(l *layout.Layout) string { return routing.Stem(l.Name) + l.ID + "-inlet" }
