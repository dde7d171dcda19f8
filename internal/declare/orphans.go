package declare

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

var shardSuffix = regexp.MustCompile(`^([a-z0-9]{8})-([0-9]{1,4})$`)

// findOrphans looks for shards of a name that hold messages and belong to no
// layout, as when the control log was lost with its backup. A first layout must
// read them before anything else. Only the management API can list them.
func findOrphans(ctx context.Context, v *control.VHost, use Use) (*routing.Generation, error) {
	client, stem := v.Management.IfReachable(ctx), routing.Stem(use.Name)
	// Names that are cut to the same stem cannot tell their shards apart.
	if client == nil || !strings.Contains(stem, use.Name) {
		return nil, nil
	}
	queues, err := v.Settings.PossibleOrphans(ctx, client, stem)
	if err != nil || len(queues) == 0 {
		// The API is down, and the policy's arguments have stood in for it.
		return nil, nil
	}
	if err := v.Log.Sync(ctx); err != nil {
		return nil, err
	}
	var found *routing.Generation
	for _, g := range generationsAmong(queues, stem, use.Policy) {
		if v.Log.State().Knows(g.ID) {
			continue
		}
		waiting, err := holdsMessages(ctx, v, g, use.Policy.Group)
		switch {
		case err != nil:
			return nil, err
		case waiting && found != nil:
			return nil, &sharded.Refusal{Summary: fmt.Sprintf("the control log is lost, and two sets of shards hold messages of unknown order: "+
				"move or delete those of one. Their ids are %s and %s", found.ID, g.ID)}
		case waiting:
			found = g
		}
	}
	if found != nil {
		found.Key, err = v.FitKey(ctx, found.Key)
	}
	return found, err
}

// generationsAmong rebuilds generations from their shards' names and types.
func generationsAmong(queues []management.Listed, stem string, policy *routing.Policy) map[string]*routing.Generation {
	generations := map[string]*routing.Generation{}
	for _, queue := range queues {
		suffix, ours := strings.CutPrefix(queue.Name, stem)
		parts := shardSuffix.FindStringSubmatch(suffix)
		if !ours || parts == nil {
			continue
		}
		g := generations[parts[1]]
		if g == nil {
			// How keys were placed is lost. A key that reads the same but is written
			// differently makes each new shard wait for all of these.
			key := append(slices.Clone(policy.Key), policy.Key[0])
			g = &routing.Generation{ID: parts[1], Backend: routing.Backend(queue.Type), Key: key, Base: stem + parts[1]}
			generations[g.ID] = g
		}
		shard, _ := strconv.Atoi(parts[2])
		g.Shards = min(max(g.Shards, shard+1), routing.MaxShards)
		g.Prefetch = cmp.Or(policy.Prefetch, routing.DefaultPrefetch(g.Shards))
	}
	return generations
}

func holdsMessages(ctx context.Context, v *control.VHost, g *routing.Generation, group string) (bool, error) {
	shards := backend.ShardsOf(g)
	backlogs, err := v.Backend(g.Backend).Count(ctx, shards, group, shards.All())
	return slices.ContainsFunc(backlogs, func(b backend.Backlog) bool { return b.Messages > 0 || b.Readers > 0 }), err
}
