package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// checkOrphans finds shards that belong to no layout.
func (v *visit) checkOrphans(ctx context.Context) error {
	unknown := v.state.Orphans(v.queues)
	if len(unknown) == 0 || !v.logRead {
		return nil
	}
	// The list of queues is newer than the state, and may show shards that were made since.
	state, err := controllog.Peek(ctx, v.connection)
	if err != nil {
		return err
	}
	byOwner := map[string]map[string]int{}
	for _, orphan := range state.Orphans(v.queues) {
		shown, err := v.connection.Inspect(orphan.Name)
		if errors.Is(err, rabbit.ErrNoQueue) {
			continue
		} else if err != nil {
			return err
		}
		if byOwner[orphan.Queue] == nil {
			byOwner[orphan.Queue] = map[string]int{}
		}
		byOwner[orphan.Queue][orphan.Pattern()] += shown.Messages
	}
	for _, owner := range slices.Sorted(maps.Keys(byOwner)) {
		v.reportOrphans(owner, byOwner[owner], state.Layouts[owner] != nil)
	}
	return nil
}

func (v *visit) reportOrphans(owner string, messages map[string]int, hasLayout bool) {
	var sets, empty []string
	for _, pattern := range slices.Sorted(maps.Keys(messages)) {
		if messages[pattern] == 0 {
			empty = append(empty, pattern)
		} else {
			sets = append(sets, fmt.Sprintf("%d in %q", messages[pattern], pattern))
		}
	}
	if len(empty) > 0 {
		v.find(Warning, "orphan-shards", owner, fmt.Sprintf("shards that belong to no layout are left over, and empty: %q", empty),
			"delete them and their exchanges; imported definitions bring shards, but not the control log that owns them")
	}
	if len(sets) == 0 {
		return
	}
	problem := "shards that belong to no layout hold messages, which no sidecar reads: " + strings.Join(sets, ", ")
	// Only a first layout takes such shards in, and only when there is no doubt about their order.
	if !hasLayout && len(sets) == 1 && v.policyFor(owner) != nil {
		v.find(Warning, "orphan-shards", owner, problem, "have an app declare or consume the name through a sidecar, which then delivers them first")
		return
	}
	v.find(Fault, "orphan-shards", owner, problem, "move the messages to the queue, with a shovel for example, and delete those shards; streams also count what has been read")
}
