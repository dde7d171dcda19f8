package status

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/internal/support/display"
)

// SideReport is one member's part in a side queue, which is a generation of one shard.
type SideReport struct {
	GenerationReport
	// KeyText is the key that is set aside, and From the shard that it was in the way of.
	KeyText string `json:"key_text"`
	From    int    `json:"from"`
}

// Side is a key that is set aside, with its side queue.
type Side struct {
	Key  string `json:"key"`
	From int    `json:"from"`
	Shard
}

// Places lists the generations and then the side queues.
func (r *QueueReport) Places() (places []*GenerationReport) {
	for i := range r.Generations {
		places = append(places, &r.Generations[i])
	}
	for i := range r.Sides {
		places = append(places, &r.Sides[i].GenerationReport)
	}
	return places
}

// Place returns the generation or the side queue with this ID, or nil.
func (r *QueueReport) Place(id string) *GenerationReport {
	for _, place := range r.Places() {
		if place.ID == id {
			return place
		}
	}
	return nil
}

// addSides merges the side queues, and counts them in the queue's lag and health.
func (q *Queue) addSides(parts []part, hideKeys bool) {
	for _, p := range parts {
		for _, report := range p.Sides {
			for _, shard := range report.Shards {
				q.side(report, shard.Name, hideKeys).addReport(p.member, shard)
			}
		}
	}
	for i := range q.SetAside {
		side := &q.SetAside[i]
		side.Lag += max(side.Backlog, 0)
		q.addShard(&side.Shard)
	}
}

func (q *Queue) side(report SideReport, name string, hideKeys bool) *Side {
	at := slices.IndexFunc(q.SetAside, func(side Side) bool { return side.Name == asInJSON(name) })
	if at < 0 {
		side := Side{Key: asInJSON(report.KeyText), From: report.From, Shard: Shard{Name: asInJSON(name), Role: RoleNone, Backlog: -1}}
		if hideKeys {
			side.Key = HiddenKey
		}
		at, q.SetAside = len(q.SetAside), append(q.SetAside, side)
	}
	return &q.SetAside[at]
}

// adviseSide is about the key that has most set aside, if that is a backlog.
func adviseSide(q *Queue) *Advice {
	if len(q.SetAside) == 0 {
		return nil
	}
	side := slices.MaxFunc(q.SetAside, func(a, b Side) int { return int(a.Lag - b.Lag) })
	lags := fmt.Sprintf("The key %q is set aside with %d messages, so other keys flow.", side.Key, side.Lag)
	switch {
	case side.Lag < laggingMessages, side.Health == HealthPaused:
		return nil
	case side.Health == HealthLagging:
		return q.finerKey(lags + " One consumer works a key at a time, so more consumers or shards will not help it.")
	}
	return &Advice{
		Remedy: FreeKey, Reason: lags + " They wait for a message that an app holds or keeps handing back. Mend the app, or park that message.",
		Command: "shardproxy park --broker URL -- " + display.ShellWord(q.Name),
	}
}
