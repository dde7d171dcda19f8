package migration

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	forcedMeaning     = "order: new messages are delivered without waiting for older ones of their key"
	supersededMeaning = "order: what the change under way has put into its shards stays there, and is delivered after the older backlog and before new messages"
	deferredMeaning   = "wait: this change can begin only when the one under way has gone further, so the command must keep running until then"
	rebindingMeaning  = "order: while the plugin's queues are unbound the broker moves keys among them, " +
		"so publishers without a sidecar can have a moment's messages reordered; none is lost"
	fanoutMeaning = "exchange: before RabbitMQ 4.3 it is declared again as a fanout. Sidecars translate their apps' declares. " +
		"An app without one may have its channel closed once, and must then declare a fanout"
)

var allRights = []string{"configure", "write", "read"}

func grants(l *layout.Layout, to *routing.Generation) []Grant {
	if to.Traits().External {
		return nil
	}
	pattern := routing.GrantPattern(l.Name)
	if to.Base != routing.Stem(l.Name)+to.ID {
		pattern = "^" + regexp.QuoteMeta(to.Base) + "(-.+)?$"
	}
	return []Grant{{"sidecar", allRights, pattern}}
}

// meaning lists what a change makes different for apps and their messages.
func meaning(l *layout.Layout, r *Request, next *layout.Spec) []string {
	from, to := &l.Generation, &next.Generation
	notes := slices.Concat(settingsChanges(&l.Spec, next), backendChanges(from.Backend, next))
	note := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	note(r.Force, forcedMeaning)
	note(r.Finer, "order: the backlog is dispatched by %s at once; messages that share it but differ in %s may be reordered", to.Key, from.Key)
	note(!from.Key.Equal(to.Key) && to.Key.IsMetBy(from.Key), "key: it now also reads gzip bodies, and a retried message's first routing key")
	note(!r.Finer && !from.Key.Equal(to.Key), "order: no new message is delivered until the whole backlog is acked, as the key changes")
	note(len(from.Weights) > 0 && len(to.Weights) == 0 && !to.Traits().External, "weights: the new shards are all equal")
	note(to.Attached, "stream: %q exists, and what it holds is delivered too", to.Base)
	note(from.Traits().Positions, "stream: %q gets no more messages; native stream clients must move themselves", from.Base)
	note(from.Traits().Plugin, "plugin: its queues go on catching publishers that have no sidecar, until `migrate --finish`")
	note(from.Traits().Plugin, "plugin: broker policies on its queues' names do not reach the new shards; those on %q do", l.Name)
	note(next.Unknown && !to.Traits().External, "policies: broker policies on %q cannot be read without --management", l.Name)
	note(to.Traits().RealQueue, "order: an ordinary queue keeps a key's order only with a single consumer")
	note(to.Traits().RealQueue, "exchange: with no consumer to drain the shards, their messages are moved, and those from bindings then show an exchange of shardproxy's")
	note(to.Traits().RealQueue && !l.HasRealQueue() && len(l.Inlets) > 1, "bindings: while they move, a message from a publisher without a sidecar can arrive twice")
	note(to.Traits().RealQueue && new(layout.SettingsOf(next.Arguments)).LimitsLength(), "length limit: it applies to messages that are moved, so with no consumer "+
		"a full queue drops its oldest or holds up the rest, as its overflow setting says")
	note(to.Traits().External && l.MaxDeliveries > 0, "max_deliveries: only the queue's own delivery limit applies")
	return notes
}

func backendChanges(from routing.Backend, next *layout.Spec) []string {
	var notes []string
	to := &next.Generation
	switch {
	case to.KeepsAll():
		notes = append(notes, "retention: messages stay until every group has read them, and for a while longer")
	case to.Traits().Positions && !to.Attached:
		notes = append(notes, "retention: messages are removed, read or not, "+retention(to.Stream))
	case from.Traits().Positions && !to.Traits().Positions:
		notes = append(notes, "retention: a message is removed when it is acked, so there is no replay")
	}
	if from == to.Backend || to.Traits().External {
		return notes
	}
	switch traits := to.Traits(); {
	case traits.Positions:
		notes = append(notes,
			"fsync: a stream confirms before it syncs to disk, so a power cut on most replicas at once can lose confirmed messages",
			"priorities: a stream ignores them")
	case !traits.SingleNode:
		notes = append(notes, "fsync: a confirm waits for the disks of most replicas",
			"priorities: x-max-priority does not apply; from RabbitMQ 4.0 a high priority overtakes earlier messages of its key")
	default:
		notes = append(notes, "fsync: a classic shard has one copy, on one node, and only persistent messages outlive its restart")
	}
	return notes
}

func retention(s routing.StreamSettings) string {
	var limits []string
	if s.MaxAge > 0 {
		limits = append(limits, fmt.Sprintf("after %s", s.MaxAge))
	}
	if s.MaxBytes > 0 {
		limits = append(limits, fmt.Sprintf("beyond %d bytes in a partition", s.MaxBytes))
	}
	return strings.Join(limits, " or ")
}

// settingsChanges lists the arguments and limits that differ.
func settingsChanges(from, to *layout.Spec) []string {
	var notes []string
	before, after := from.Arguments.Decoded(), to.Arguments.Decoded()
	for name := range layout.Overlay(from.Arguments, to.Arguments).All() {
		was, now := before[string(name)], after[string(name)]
		if string(name) != "x-queue-type" && orUnset(was) != orUnset(now) {
			notes = append(notes, fmt.Sprintf("%s: %s, was %s", name, orUnset(now), orUnset(was)))
		}
	}
	if from.MaxDeliveries != to.MaxDeliveries {
		notes = append(notes, fmt.Sprintf("max_deliveries: %d, was %d (0 is no limit)", to.MaxDeliveries, from.MaxDeliveries))
	}
	if from.RetryDelay != to.RetryDelay {
		notes = append(notes, fmt.Sprintf("retry_delay: %s, was %s", to.RetryDelay, from.RetryDelay))
	}
	if from.Order != to.Order {
		notes = append(notes, fmt.Sprintf("order: %s, was %s", to.Order, from.Order))
	}
	return notes
}

func orUnset(value any) string {
	if value == nil {
		return "unset"
	}
	return fmt.Sprint(value)
}
