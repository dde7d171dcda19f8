package peers

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
)

const collectTimeout = 2 * time.Second

// Report is what members send each other on request.
type Report struct {
	status.Report
	// Sequences holds each group's latest message, by layout ID and group.
	Sequences map[string]uint64 `json:"sequences"`
	// Forwarding holds the number of messages on their way from the inlet, by layout ID.
	Forwarding map[string]int `json:"forwarding,omitempty"`
	// Next holds the first offset that has not been read, by partition and group.
	Next map[string]uint64 `json:"next,omitempty"`
}

type reportCache struct {
	sync.Mutex
	latest []Report
	at     time.Time
}

// Reports asks the peers for theirs. The larger the pool, the longer an answer is
// used again, unless a fresh one is needed.
func (p *Pool) Reports(ctx context.Context, fresh bool) []Report {
	gossip, peers, cache := p.gossip.Load(), p.Size()-1, &p.reports
	if gossip == nil || peers == 0 {
		return nil
	}
	asked := time.Now()
	if !fresh {
		asked = asked.Add(-min(time.Duration(peers*peers)*time.Millisecond, time.Minute))
	}
	cache.Lock()
	defer cache.Unlock()
	if cache.at.After(asked) {
		return cache.latest
	}
	ctx, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	cache.latest, cache.at = nil, time.Now()
	for member, encoded := range (*gossip).Collect(ctx) {
		var report Report
		if member != p.self && json.Unmarshal(encoded, &report) == nil {
			cache.latest = append(cache.latest, report)
		}
	}
	return cache.latest
}
