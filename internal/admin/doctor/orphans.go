package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// shardName finds the queue and the generation in the name of a shard, or of its front queue.
var shardName = regexp.MustCompile(`(?s)` + ownPattern + `q\.(.*)\.([a-z0-9]{8})-[0-9]{1,4}(?:-front)?$`)

// checkOrphans finds shards that hold messages and belong to no layout.
func (v *visit) checkOrphans(ctx context.Context) error {
	unknown := slices.DeleteFunc(slices.Clone(v.queues), func(queue string) bool {
		parts := shardName.FindStringSubmatch(queue)
		return parts == nil || v.state.Knows(parts[2])
	})
	if len(unknown) == 0 || !v.logRead {
		return nil
	}
	// The list of queues is newer than the state, and may show shards that were made since.
	state, err := controllog.Peek(ctx, v.connection)
	if err != nil {
		return err
	}
	byOwner := map[string]map[string]int{}
	for _, queue := range unknown {
		parts := shardName.FindStringSubmatch(queue)
		owner, generation := parts[1], parts[2]
		shown, err := v.connection.Inspect(queue)
		if err != nil && !errors.Is(err, rabbit.ErrNoQueue) {
			return err
		}
		if shown.Messages == 0 || state.Knows(generation) {
			continue
		}
		if byOwner[owner] == nil {
			byOwner[owner] = map[string]int{}
		}
		byOwner[owner][generation] += shown.Messages
	}
	for _, owner := range slices.Sorted(maps.Keys(byOwner)) {
		v.reportOrphans(owner, byOwner[owner], state.Layouts[owner] != nil)
	}
	return nil
}

func (v *visit) reportOrphans(owner string, messages map[string]int, hasLayout bool) {
	var sets []string
	for _, generation := range slices.Sorted(maps.Keys(messages)) {
		sets = append(sets, fmt.Sprintf("%d in %q", messages[generation], routing.Stem(owner)+generation+"-*"))
	}
	problem := "shards that belong to no layout hold messages, which no sidecar reads: " + strings.Join(sets, ", ")
	// Only a first layout takes such shards in, and only when there is no doubt about their order.
	if !hasLayout && len(sets) == 1 && v.policyFor(owner) != nil {
		v.find(Warning, "orphan-shards", owner, problem, "have an app declare or consume the name through a sidecar, which then delivers them first")
		return
	}
	v.find(Fault, "orphan-shards", owner, problem, "move the messages to the queue, with a shovel for example, and delete those shards; streams also count what has been read")
}
