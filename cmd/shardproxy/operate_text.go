package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shardproxy/shardproxy/internal/admin/operate"
	"github.com/shardproxy/shardproxy/internal/support/display"
)

const (
	dryRunLine    = "This was a dry run: nothing has changed."
	maxListedBody = 40
)

func pausedWhat(key string) string {
	if key == "" {
		return "all deliveries"
	}
	return fmt.Sprintf("the key %q", key)
}

func (t *statusText) messages(messages ...operate.Message) {
	if len(messages) > 0 {
		t.row("SHARD", "KEY", "MESSAGE ID", "STATE", "DELIVERIES", "CONSUMER", "POD", "BYTES", "BODY")
	}
	for _, m := range messages {
		t.row(m.Shard, fmt.Sprintf("%q", m.Key), cmp.Or(m.MessageID, "-"), m.State, m.Deliveries, cmp.Or(m.Consumer, "-"), cmp.Or(m.Member, "-"),
			m.Bytes, fmt.Sprintf("%.*s", maxListedBody, m.BodyStart))
	}
}

func (t *statusText) look(look *operate.Look) {
	t.messages(look.Messages...)
	var seen int
	for _, shard := range look.Shards {
		seen += shard.Seen
	}
	t.linef("Listed %d of %d matching messages, among %d that it looked at.", len(look.Messages), look.Matching, seen)
	t.coverage(&look.Coverage)
}

func (t *statusText) coverage(c *operate.Coverage) {
	shards, unseen := map[string][]string{}, map[string]int64{}
	for _, shard := range c.Limited() {
		name := strconv.Itoa(shard.Shard)
		if shard.SetAside {
			name += " (set aside)"
		}
		shards[shard.Limit], unseen[shard.Limit] = append(shards[shard.Limit], name), unseen[shard.Limit]+shard.Unseen
	}
	for _, limit := range slices.Sorted(maps.Keys(shards)) {
		t.linef("It did not reach %d more in shard %s: %s.", unseen[limit], strings.Join(shards[limit], ", "), limit)
	}
	switch {
	case c.Inlet > 0:
		t.linef("It did not reach %d that wait in the inlet for a sidecar to forward them.", c.Inlet)
	case len(shards) == 0:
		t.row("It got to the end of every shard that matters.")
	}
}

func (t *statusText) parking(queue string, parking *operate.Parking) {
	if parking.Message != nil {
		t.messages(*parking.Message)
	} else {
		t.coverage(&parking.Coverage)
	}
	switch {
	case parking.DryRun:
		t.linef("Would park %d. %s", parking.Parked, dryRunLine)
	case parking.Parked > 0:
		t.linef("Parked %d. To bring them back: shardproxy dlq replay %s --broker URL", parking.Parked, display.ShellWord(queue))
	default:
		t.row("Parked nothing.")
	}
}

func (t *statusText) pausing(queue string, done *operate.Pausing) {
	if len(done.Pauses) == 0 {
		t.linef("Nothing of %q is paused.", queue)
	}
	for _, pause := range done.Pauses {
		group := ""
		if pause.Group != nil {
			group = fmt.Sprintf(" for the group %q", *pause.Group)
		}
		t.linef("Paused since %s: %s of %q%s.", timeCell(pause.Since), pausedWhat(pause.Key), queue, group)
	}
	if len(done.Members) > 0 {
		t.linef("Confirmed by %s.", strings.Join(done.Members, ", "))
	}
	switch {
	case done.DryRun:
		t.row(dryRunLine)
	case !done.Changed:
		t.row("That was so before: nothing has changed.")
	}
}
