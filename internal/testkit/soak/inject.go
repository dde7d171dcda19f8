package soak

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// play injects a round's faults, and returns when all have healed.
func (p *pool) play(round Round) {
	var lanes sync.WaitGroup
	for _, sequence := range round.sequences() {
		lanes.Go(func() {
			for _, fault := range sequence {
				time.Sleep(fault.Delay)
				p.journal.note("begin: %s", fault)
				heal := p.inject(fault, round)
				time.Sleep(fault.For)
				heal()
				p.journal.note("healed: %s", fault)
			}
		})
	}
	lanes.Wait()
}

func (p *pool) inject(f Fault, round Round) (heal func()) {
	switch {
	case slices.Contains(sidecarLane, f.Kind):
		return p.hitSidecar(f.Kind, p.members[f.Target])
	case slices.Contains(nodeLane, f.Kind):
		return p.hitNode(f.Kind, p.cluster.Nodes[f.Target])
	case f.Kind == StickKey:
		return p.stickKey(p.members[f.Target])
	case f.Kind == ChangePolicy:
		p.changePolicies(f.Choice, round)
		return func() {}
	case f.Kind == SplitGossip:
		healOne, healOther := isolate(p.members[:f.Target+1]), isolate(p.members[f.Target+1:])
		return func() { healOne(); healOther() }
	}
	return p.changeLayout(f, slices.ContainsFunc(round, func(other Fault) bool { return slices.Contains(nodeLane, other.Kind) }))
}

func (p *pool) hitSidecar(kind Kind, m *member) (heal func()) {
	eachLink := func(change func(*rig.Relay)) {
		for _, link := range m.links {
			change(link)
		}
	}
	switch kind {
	case FreezeSidecar:
		m.Freeze()
		return m.Thaw
	case CutLink:
		eachLink((*rig.Relay).Refuse)
		return func() { eachLink((*rig.Relay).Heal) }
	case SilenceLink:
		eachLink((*rig.Relay).Silence)
		return func() { eachLink((*rig.Relay).Heal) }
	case StopSidecar:
		// A process that has only just started has no handler for the signal yet.
		rig.Eventually(p.t, m.Name+" listens", func() bool { return rig.Listening(m.AdminAddress) })
		m.keepCounts()
		m.Stop(p.t)
	default:
		m.keepCounts()
		m.Kill()
	}
	return func() { m.Restart(p.t) }
}

func (p *pool) hitNode(kind Kind, node *rig.Node) (heal func()) {
	switch t := p.t; kind {
	case FreezeNode:
		node.Freeze(t)
		return func() { node.Thaw(t) }
	case MemoryAlarm:
		node.MemoryAlarm(t, true)
		return func() { node.MemoryAlarm(t, false) }
	case DiskAlarm:
		node.DiskAlarm(t, true)
		return func() { node.DiskAlarm(t, false) }
	case RestartNode:
		node.Stop(t)
	default:
		node.Kill(t)
	}
	return func() { node.Start(p.t) }
}

// maxPlans allows for policies that change while a command runs. The command
// then refuses the plan that it has shown, and asks to be run again.
const maxPlans = 3

// changeLayout starts a command, which may fail only if a node is hit meanwhile.
func (p *pool) changeLayout(f Fault, mayFail bool) (await func()) {
	name := p.queues[f.Target].name
	now := p.generation(name)
	args := []string{string(f.Kind), name}
	if f.Kind == Migrate {
		others := slices.DeleteFunc(slices.Clone(backends), func(backend string) bool { return backend == now.Backend })
		args = append(args, "--to", others[f.Choice%len(others)])
	} else {
		shards := minShards + f.Choice%(maxShards-minShards)
		if shards >= len(now.Shards) {
			shards++
		}
		args = append(args, "--shards", strconv.Itoa(shards))
	}
	p.journal.note("shardproxy %v", args)
	for _, node := range p.cluster.Nodes {
		args = append(args, "--broker", p.vhost.On(node).URLAs(p.account), "--stream-addresses", streamAddress(node))
	}
	args = append(args, "--management", p.vhost.Broker.ManagementURL)
	command := rig.StartCommand(p.t, args...)
	return func() {
		for tries := 1; ; tries++ {
			// It may wait for a node's boot, and then for the backlog.
			rig.Within(p.t, 3*rig.Patience, "shardproxy "+args[0]+" ends", command.Exited)
			code := command.Wait(p.t)
			p.journal.note("shardproxy %s exited with %d:\n%s", args[0], code, command.Log())
			switch {
			case code == 0, mayFail:
				return
			case tries == maxPlans, !strings.Contains(command.Log(), "so this one was not made; run the command again"):
				p.journal.breach("shardproxy %s failed with all nodes sound:\n%s", args[0], command.Log())
				return
			}
			command = rig.StartCommand(p.t, args...)
		}
	}
}

// generation is a queue's layout at the last check of coverage.
func (p *pool) generation(name string) status.Generation {
	index := slices.IndexFunc(p.covered.Queues, func(q status.Queue) bool { return q.Name == name })
	return p.covered.Queues[index].Generations[0]
}
