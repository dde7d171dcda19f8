package control

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// orphanInterval is long, since the broker goes through all its queues to list some, and
// shards lose their layout only with the control log.
const orphanInterval = 30 * time.Minute

// watchForOrphans reports the shards that no layout owns, as after definitions were imported into a new broker.
func (v *VHost) watchForOrphans() {
	var reported []string
	var lookedAt time.Time
	var secret string
	wait.Repeat(v.Ctx, nil, stepInInterval, func() {
		state := v.State()
		due := time.Since(lookedAt) >= orphanInterval || len(reported) > 0 && time.Since(lookedAt) >= SurveyInterval || secret != string(state.Secret)
		if !due || v.Log.Health() != nil || len(state.Layouts) == 0 {
			return
		}
		ctx, cancel := context.WithTimeout(v.Ctx, sharded.CallTimeout)
		defer cancel()
		orphans, err := v.findOrphans(ctx)
		lookedAt, secret = time.Now(), string(state.Secret)
		if err != nil {
			// Other problems say that the broker or its API is down.
			lookedAt = lookedAt.Add(SurveyInterval - orphanInterval)
			return
		}
		for _, queue := range reported {
			if orphans[queue] == nil {
				v.Problems.Clear(status.OrphanShards, v.Name, queue)
			}
		}
		reported = slices.Collect(maps.Keys(orphans))
		for queue, patterns := range orphans {
			v.Raise(status.OrphanShards, queue, fmt.Sprintf("no layout owns the shards %q, so no sidecar reads them", patterns),
				"`shardproxy doctor` counts their messages; move those to the queue, and delete the shards")
		}
	})
}

// findOrphans returns the patterns of their names, by the queue that they were of.
func (v *VHost) findOrphans(ctx context.Context) (map[string][]string, error) {
	api := v.Management.IfReachable(ctx)
	if api == nil {
		return nil, errors.New("the management API is not in use")
	}
	listed, err := api.QueuesContaining(ctx, v.Name, routing.Prefix)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, queue := range listed {
		names = append(names, queue.Name)
	}
	if len(v.State().Orphans(names)) == 0 {
		return nil, nil
	}
	// The list may show shards that were made, or deleted, a moment ago.
	if err := v.Log.Sync(ctx); err != nil {
		return nil, err
	}
	patterns := map[string][]string{}
	for _, orphan := range v.State().Orphans(names) {
		if slices.Contains(patterns[orphan.Queue], orphan.Pattern()) {
			continue
		}
		_, err := v.Topology.Inspect(ctx, orphan.Name)
		if err == nil {
			patterns[orphan.Queue] = append(patterns[orphan.Queue], orphan.Pattern())
		} else if !errors.Is(err, rabbit.ErrNoQueue) {
			return nil, err
		}
	}
	return patterns, nil
}
