package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

type permission string

const (
	configure permission = "configure"
	write     permission = "write"
	read      permission = "read"
)

// absent is a name that nothing has.
const absent = routing.Prefix + "doctor.absent"

var ownPattern = "^" + regexp.QuoteMeta(routing.Prefix)

func exactly(name string) string { return "^" + regexp.QuoteMeta(name) + "$" }

// need is a right that the sidecar's account must have, and a pattern that gives it.
type need struct {
	permission    permission
	name, pattern string
}

func allRights(pattern string, names ...string) (needs []need) {
	for _, name := range names {
		needs = append(needs, need{configure, name, pattern}, need{write, name, pattern}, need{read, name, pattern})
	}
	return needs
}

func (v *visit) needs() []need {
	needs := allRights(ownPattern, controllog.Name, controllog.BackupName, routing.DeadQueue, controllog.LifeQueue(forecastID), routing.Prefix+"fence."+forecastID)
	// A reader finds a queue's end by sending itself a mark. This also covers a dead-letter exchange of "".
	needs = append(needs, need{write, management.DefaultExchange, exactly(management.DefaultExchange)})
	for _, s := range v.subjects {
		// It inspects and reads the real queue, and binds exchanges of its own to it for rejects and for unshard.
		needs = append(needs, allRights(exactly(s.name), s.name)...)
		needs = append(needs, allRights(ownPattern, routing.Stem(s.name)+forecastID, parking.StreamName(s.name, 0))...)
		if g := s.layout.Generation; g.Traits().Positions && !routing.IsReserved(g.Base) {
			needs = append(needs, allRights("^"+regexp.QuoteMeta(g.Base)+"(-|$)", g.Base, g.ShardName(0))...)
		}
		if shards := v.pluginShards(s.name); len(shards) > 0 {
			needs = append(needs, need{read, shards[0], "^" + routing.PluginPrefix})
		}
		if exchange := s.arguments.Text("x-dead-letter-exchange"); exchange != "" {
			needs = append(needs, need{write, exchange, exactly(exchange)})
		}
	}
	return needs
}

// allowed asks with a request that the broker refuses in any case, but at a
// later step than its check of the right. That works with every kind of
// authentication, and touches nothing.
func (v *visit) allowed(n need) (bool, error) {
	channel, err := v.connection.Channel()
	if err != nil {
		return false, err
	}
	defer func() { _ = channel.Close() }()
	const invalid = "shardproxy doctor checks a right"
	switch n.permission {
	case configure:
		_, err = channel.QueueDeclare(n.name, true, false, false, false, amqp.Table{"x-expires": invalid})
	case write:
		err = channel.QueueBind(n.name, "", absent, false, nil)
	case read:
		_, err = channel.Consume(n.name, "", false, false, false, false, amqp.Table{"x-priority": invalid})
	}
	refusal, _ := errors.AsType[*amqp.Error](err)
	if refusal == nil || !refusal.Server {
		return true, err
	}
	return refusal.Code != amqp.AccessRefused || strings.Contains(refusal.Reason, absent), nil
}

func (v *visit) checkOwnGrants(ctx context.Context) error {
	var lacking []string
	added := map[permission][]string{}
	for _, n := range v.needs() {
		if slices.Contains(added[n.permission], n.pattern) {
			continue
		}
		if allowed, err := v.allowed(n); err != nil {
			return err
		} else if !allowed {
			lacking = append(lacking, fmt.Sprintf("%s %q", n.permission, strings.TrimSuffix(n.name, forecastID)))
			added[n.permission] = append(added[n.permission], n.pattern)
		}
	}
	if len(lacking) == 0 {
		return nil
	}
	user := v.cfg.Brokers[0].User
	grants, err := v.grants(ctx)
	grant := v.leastGrant(user)
	if i := slices.IndexFunc(grants, func(g management.Grant) bool { return g.User == user }); i >= 0 {
		grant = widen(grants[i], added)
	}
	v.find(Fault, "sidecar-grant", "", fmt.Sprintf("the sidecar's account %q may not %s", user, strings.Join(lacking, ", ")), v.setPermissions(grant))
	return err
}

// leastGrant covers all needs, for when the present grant cannot be seen.
func (v *visit) leastGrant(user string) management.Grant {
	patterns := map[permission][]string{}
	for _, n := range v.needs() {
		if !slices.Contains(patterns[n.permission], n.pattern) {
			patterns[n.permission] = append(patterns[n.permission], n.pattern)
		}
	}
	return widen(management.Grant{User: user}, patterns)
}

func widen(grant management.Grant, added map[permission][]string) management.Grant {
	for permission, pattern := range map[permission]*string{configure: &grant.Configure, write: &grant.Write, read: &grant.Read} {
		// An empty pattern allows nothing, but an empty alternative everything.
		*pattern = strings.Join(slices.DeleteFunc(append([]string{*pattern}, added[permission]...), func(p string) bool { return p == "" }), "|")
	}
	return grant
}

func (v *visit) setPermissions(g management.Grant) string {
	return fmt.Sprintf("rabbitmqctl set_permissions -p %s %s %s %s %s", display.ShellWord(v.vhost), display.ShellWord(g.User),
		display.ShellWord(g.Configure), display.ShellWord(g.Write), display.ShellWord(g.Read))
}

func (v *visit) grants(ctx context.Context) ([]management.Grant, error) {
	if v.api == nil || !v.administrator {
		return nil, nil
	}
	return v.api.Grants(ctx, v.vhost)
}

// checkAppGrants finds the publishers that must take the slow way, through the inlet.
func (v *visit) checkAppGrants(ctx context.Context) error {
	grants, err := v.grants(ctx)
	for _, grant := range grants {
		var names, patterns []string
		for _, s := range v.subjects {
			g := &s.layout.Generation
			if g.Traits().Positions || g.Traits().External || !s.straight || grant.User == v.cfg.Brokers[0].User {
				continue
			}
			publishes, first := grant.MayWrite(s.layout.Exchange())
			direct, second := grant.MayWrite(g.ShardName(0))
			if err = cmp.Or(err, first, second); publishes && !direct {
				names, patterns = append(names, s.name), append(patterns, routing.GrantPattern(s.name))
			}
		}
		if len(names) > 0 {
			v.find(Warning, "app-grant", "", fmt.Sprintf("user %q may publish to %q but not to the shards, so its messages take the slower way through the inlet", grant.User, names),
				v.setPermissions(widen(grant, map[permission][]string{write: patterns})))
		}
	}
	return err
}
