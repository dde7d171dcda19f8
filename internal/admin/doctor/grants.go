package doctor

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

var ownPattern = "^" + regexp.QuoteMeta(routing.Prefix)

func exactly(name string) string { return "^" + regexp.QuoteMeta(name) + "$" }

// need is a right that the sidecar's account must have, and a pattern that gives it.
type need struct {
	permission    rabbit.Permission
	name, pattern string
}

func allRights(pattern string, names ...string) (needs []need) {
	for _, name := range names {
		needs = append(needs, need{rabbit.Configure, name, pattern}, need{rabbit.Write, name, pattern}, need{rabbit.Read, name, pattern})
	}
	return needs
}

func (v *visit) needs() []need {
	needs := allRights(ownPattern, controllog.Name, controllog.BackupName, routing.DeadQueue, controllog.LifeQueue(forecastID), routing.Prefix+"fence."+forecastID)
	// A reader finds a queue's end by sending itself a mark. This also covers a dead-letter exchange of "".
	needs = append(needs, need{rabbit.Write, management.DefaultExchange, exactly(management.DefaultExchange)})
	for _, s := range v.subjects {
		// It inspects and reads the real queue, and binds exchanges of its own to it for rejects and for unshard.
		needs = append(needs, allRights(exactly(s.name), s.name)...)
		needs = append(needs, allRights(ownPattern, routing.Stem(s.name)+forecastID, parking.StreamName(s.name, 0))...)
		if g := s.layout.Generation; g.Traits().Positions && !routing.IsReserved(g.Base) {
			needs = append(needs, allRights("^"+regexp.QuoteMeta(g.Base)+"(-|$)", g.Base, g.ShardName(0))...)
		}
		if shards := v.pluginShards(s.name); len(shards) > 0 {
			needs = append(needs, need{rabbit.Read, shards[0], "^" + routing.PluginPrefix})
		}
		// Shards that were made with an earlier exchange need it until they are gone.
		settings := []wire.Table{s.arguments, s.layout.Arguments}
		if s.layout.Old != nil {
			settings = append(settings, s.layout.Old.Arguments)
		}
		for _, arguments := range settings {
			if exchange := arguments.Text("x-dead-letter-exchange"); exchange != "" {
				needs = append(needs, need{rabbit.Write, exchange, exactly(exchange)})
			}
		}
	}
	return needs
}

func (v *visit) checkOwnGrants(ctx context.Context) error {
	var lacking []string
	added := map[rabbit.Permission][]string{}
	for _, n := range v.needs() {
		if slices.Contains(added[n.permission], n.pattern) {
			continue
		}
		if allowed, err := v.connection.Allows(n.permission, n.name); err != nil {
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
	patterns := map[rabbit.Permission][]string{}
	for _, n := range v.needs() {
		if !slices.Contains(patterns[n.permission], n.pattern) {
			patterns[n.permission] = append(patterns[n.permission], n.pattern)
		}
	}
	return widen(management.Grant{User: user}, patterns)
}

func widen(grant management.Grant, added map[rabbit.Permission][]string) management.Grant {
	for permission, pattern := range map[rabbit.Permission]*string{rabbit.Configure: &grant.Configure, rabbit.Write: &grant.Write, rabbit.Read: &grant.Read} {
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
