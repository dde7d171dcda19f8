package status

import (
	"fmt"
	"strings"

	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// A queue is uneven from this skew, once its busiest shard has had
	// enough messages to rule out chance.
	unevenSkew     = 2
	unevenMessages = 1000
	// minHotShare is the least part of the traffic that makes a key hot.
	minHotShare = 0.05
)

// advise picks the remedy for a queue that lags or is uneven, or returns nil.
func advise(q *Queue, parts []part) *Advice {
	if q.Consumers == 0 || q.Change != nil || q.IsPaused() {
		return nil // The first is a problem of its own, and the others must end first.
	}
	if advice := adviseSide(q); advice != nil {
		return advice
	}
	var behind, busiest *Shard
	for i := range q.current().Shards {
		shard := &q.current().Shards[i]
		if shard.Health == HealthLagging && (behind == nil || shard.Lag > behind.Lag) {
			behind = shard
		}
		if busiest == nil || shard.load() > busiest.load() {
			busiest = shard
		}
	}
	switch {
	case behind != nil:
		return adviseLagging(q, behind, parts)
	case q.Skew >= unevenSkew && busiest.load() >= unevenMessages:
		return adviseUneven(q, busiest)
	}
	return nil
}

func adviseLagging(q *Queue, shard *Shard, parts []part) *Advice {
	var consumers, idle int
	for _, p := range parts {
		if p.member == shard.Holder {
			consumers, idle = p.Consumers, p.IdleConsumers
		}
	}
	lags := fmt.Sprintf("Shard %d has a lag of %d", shard.Index, shard.Lag)
	// One consumer works a key, so a key with one consumer's share of the work is at its limit.
	key, share := q.hottestKey(shard)
	switch ordered := q.Order != "none"; {
	case ordered && share >= max(minHotShare, 1/float64(max(q.Consumers, 2))):
		return q.finerKey(fmt.Sprintf("%s, and its key %q is %.0f%% of the queue's traffic. One consumer works a key at a time, so more consumers or shards will not help.",
			lags, key, 100*share))
	case ordered && idle > 0 && 2*idle >= consumers:
		return q.finerKey(fmt.Sprintf("%s while %d of its holder's %d consumers are idle: it has too few keys to share among them.",
			lags, idle, consumers))
	case ordered && shard.Lent > 0 && 2*q.IdleConsumers >= q.Consumers:
		return q.finerKey(fmt.Sprintf("%s although it lends, and %d of the pool's %d consumers are idle: it has too few keys to share among them.",
			lags, q.IdleConsumers, q.Consumers))
	case shard.Lent == 0 && len(shard.Loans) == 0 && q.IdleConsumers > idle && len(q.current().Shards) < routing.MaxShards:
		return q.moreShards(len(parts), fmt.Sprintf("%s and has lent nothing to the idle consumers of other members (%d). Lending needs every member on this release, "+
			"and TCP to the holder's gossip port; their logs say what failed. Without it, more shards spread the keys.", lags, q.IdleConsumers-idle))
	}
	return &Advice{Remedy: MoreConsumers, Reason: lags + " and no one key is the cause. Run more copies of the app, or more consumers in each: they borrow the shard's keys."}
}

func adviseUneven(q *Queue, shard *Shard) *Advice {
	uneven := fmt.Sprintf("Nothing lags yet, but the busiest shard gets %.1f times its share", q.Skew)
	shards := len(q.current().Shards)
	if key, share := q.hottestKey(shard); share >= max(minHotShare, 1/float64(shards)) {
		return q.finerKey(fmt.Sprintf("%s, and the key %q alone is %.0f%% of the traffic.", uneven, key, 100*share))
	}
	if shards >= routing.MaxShards {
		return nil
	}
	return q.moreShards(1, uneven+", from many keys. Idle consumers can borrow them, but one sidecar reads them all. More shards spread that work.")
}

// hottestKey returns a shard's commonest key and its part of the queue's traffic.
func (q *Queue) hottestKey(shard *Shard) (key string, share float64) {
	for _, hot := range q.HotKeys {
		if hot.Shard == shard.Index && q.KeyedMessages > 0 {
			return hot.Key, min(1, float64(hot.Count)/float64(q.KeyedMessages))
		}
	}
	return "", 0
}

func (q *Queue) finerKey(reason string) *Advice {
	return &Advice{
		Remedy:  FinerKey,
		Reason:  reason + " Choose a SPEC that splits each key. With --finer, which declares that no new key spans two old ones, it splits the backlog too.",
		Command: reshardCommand(q.Name, "--key SPEC --finer"),
	}
}

func (q *Queue) moreShards(members int, reason string) *Advice {
	shards := min(2*max(len(q.current().Shards), members), routing.MaxShards)
	return &Advice{Remedy: MoreShards, Reason: reason, Command: reshardCommand(q.Name, fmt.Sprintf("--shards %d", shards))}
}

func reshardCommand(name, flags string) string {
	if strings.HasPrefix(name, "-") {
		return fmt.Sprintf("shardproxy reshard --broker URL %s -- %s", flags, display.ShellWord(name))
	}
	return fmt.Sprintf("shardproxy reshard %s --broker URL %s", display.ShellWord(name), flags)
}
