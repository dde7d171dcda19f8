package migration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/shardproxy/shardproxy/internal/declare"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

// finish removes what was kept for a way back. Each step looks at what is left to do.
func (m *Migrator) finish(ctx context.Context, screen *screen) error {
	l := m.Queue.Layout()
	for _, g := range l.Kept {
		if err := m.append(ctx, layout.Release{Ref: layout.Ref{Queue: m.Queue.Name, Generation: g.ID}}); err != nil && !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	if len(l.PluginInlets()) == 0 {
		return nil
	}
	inlet := finalInlet(l)
	if err := m.declareInlet(ctx, l, inlet); err != nil {
		return fmt.Errorf("making the inlet: %w", err)
	}
	// The inlet must be bound before the policy goes, which unbinds all of the plugin's queues.
	if !slices.Contains(l.Inlets, inlet) {
		if err := m.leavePluginQueues(ctx, layout.Swap{To: inlet, Keep: true}, screen); err != nil {
			return err
		}
	}
	exchange, err := m.awaitPolicy(ctx, inlet, screen)
	if err != nil {
		return err
	}
	if err := m.makeFanout(ctx, exchange, inlet); err != nil {
		return fmt.Errorf("declaring exchange %q as a fanout: %w", l.Name, err)
	}
	if err := m.leavePluginQueues(ctx, layout.Swap{To: inlet}, screen); err != nil {
		return err
	}
	screen.say("The sharding plugin is no longer needed for %q. Once that holds for all its exchanges, clear its policies and disable it.", l.Name)
	return nil
}

// declareInlet also makes an exchange of the same name, to serve as an alternate exchange.
func (m *Migrator) declareInlet(ctx context.Context, l *layout.Layout, name string) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := inlet.Declare(ctx, m.VHost.VHost, name, &l.Generation); err != nil {
		return err
	}
	return m.VHost.Topology.DeclareFanout(ctx, rabbit.Fanout{Name: name, Queue: name})
}

func (m *Migrator) leavePluginQueues(ctx context.Context, swap layout.Swap, screen *screen) error {
	l := m.Queue.Layout()
	found, err := m.Management.PluginShards(ctx, m.VHost.Name, l.Name)
	if err != nil {
		return err
	}
	swap.From = slices.Compact(slices.Sorted(slices.Values(append(found, l.PluginInlets()...))))
	return m.swap(ctx, swap, screen)
}

// pluginExchange is the sharded exchange on its way out of the plugin.
type pluginExchange struct {
	management.Exchange
	policy management.Policy
	// needsFanout says that its type would go with the plugin.
	needsFanout bool
}

// free reports whether the plugin has let go, and no message can be dropped while
// the exchange is replaced: the broker confirms what it finds no binding for.
func (x *pluginExchange) free(inlet string) bool {
	if x.policy.Name != "" && x.policy.Definition == nil || x.policy.Definition["shards-per-node"] != nil {
		return false
	}
	return !x.needsFanout || !x.Exists || x.policy.Definition["alternate-exchange"] == inlet
}

func (m *Migrator) readExchange(ctx context.Context) (x pluginExchange, err error) {
	l := m.Queue.Layout()
	x.Exchange, err = m.Management.Exchange(ctx, m.VHost.Name, l.Name)
	if err != nil || !x.Exists {
		// An earlier run may have ended between the delete and the declare.
		x.Durable, x.needsFanout = true, true
		return x, err
	}
	x.policy, err = m.Management.AppliedPolicy(ctx, m.VHost.Name, l.Name)
	if err != nil || x.Type != routing.ModulusHash {
		return x, err
	}
	builtIn, err := m.Management.HasModulusHashBuiltIn(ctx)
	x.needsFanout = !builtIn
	return x, err
}

// awaitPolicy asks for a policy that overrides the plugin's on this exchange
// alone. Clearing the plugin's would cut off the other exchanges that it matches.
func (m *Migrator) awaitPolicy(ctx context.Context, inlet string, screen *screen) (pluginExchange, error) {
	for asked := ""; ; {
		x, err := m.readExchange(ctx)
		if err != nil || x.free(inlet) {
			return x, err
		}
		command, err := overrideCommand(m.VHost.Name, m.Queue.Name, inlet, &x.policy)
		if err != nil {
			return x, err
		}
		if command != asked {
			screen.say("Waiting: run this, to take the exchange from the plugin and to catch messages while it is replaced:")
			screen.say("  %s", command)
			asked = command
		}
		if !wait.Sleep(ctx, pollInterval) {
			return x, ctx.Err()
		}
	}
}

func overrideCommand(vhost, exchange, inlet string, current *management.Policy) (string, error) {
	definition := map[string]any{}
	maps.Copy(definition, current.Definition)
	delete(definition, "shards-per-node")
	delete(definition, "routing-key")
	definition["alternate-exchange"] = inlet
	text, err := json.Marshal(definition)
	return fmt.Sprintf("rabbitmqctl set_policy -p %s --apply-to exchanges --priority %d %s %s %s",
		display.ShellWord(vhost), max(0, current.Priority)+1, display.ShellWord(routing.Prefix+"finish."+exchange),
		display.ShellWord("^"+regexp.QuoteMeta(exchange)+"$"), display.ShellWord(string(text))), err
}

// makeFanout replaces an exchange whose type is the plugin's, and has sidecars translate declares of it.
func (m *Migrator) makeFanout(ctx context.Context, x pluginExchange, inlet string) error {
	if x.needsFanout {
		if err := m.replaceExchange(ctx, x, inlet); err != nil {
			return err
		}
		x.Type = wire.Fanout
	}
	return within(ctx, stepTimeout, func(ctx context.Context) error { return declare.Exchange(ctx, m.Queue, x.Type, true) })
}

func (m *Migrator) replaceExchange(ctx context.Context, x pluginExchange, inlet string) error {
	name := m.Queue.Name
	var sources []management.Inbound
	if x.Exists {
		var err error
		sources, err = m.Management.BindingsToExchange(ctx, m.VHost.Name, name)
		if err != nil {
			return err
		}
	}
	leading := func(b management.Inbound, to string) rabbit.Binding {
		return rabbit.Binding{Exchange: b.Source, To: to, Key: b.RoutingKey, Arguments: b.Arguments, ToExchange: to == name}
	}
	// An interrupt must not leave the apps without their exchange.
	return m.onChannel(context.WithoutCancel(ctx), func(channel *rabbit.Channel) error {
		// Other exchanges are bound straight to the inlet meanwhile. A queue that is reached in two ways gets one copy.
		for _, b := range sources {
			if err := channel.Bind(leading(b, inlet)); err != nil {
				return err
			}
		}
		fanout := rabbit.Exchange{Name: name, Type: wire.Fanout, Durable: x.Durable, AutoDelete: x.AutoDelete, Internal: x.Internal, Arguments: x.Arguments}
		err := channel.ReplaceExchange(fanout, inlet, "#")
		for _, b := range sources {
			if err == nil {
				err = channel.Bind(leading(b, name))
			}
			if err == nil {
				err = channel.Unbind(leading(b, inlet))
			}
		}
		return err
	})
}

// strangers lists what else takes a share of the messages of a hashing exchange.
func (m *Migrator) strangers(ctx context.Context, l *layout.Layout) ([]string, error) {
	if m.Management == nil || l.ExchangeType != "" && l.ExchangeType != routing.ModulusHash {
		return nil, nil
	}
	bindings, err := m.Management.BindingsFrom(ctx, m.VHost.Name, l.Name)
	var names []string
	for _, b := range bindings {
		if !routing.IsPluginShard(b.Destination) && b.Destination != finalInlet(l) {
			names = append(names, b.Destination)
		}
	}
	return names, err
}
