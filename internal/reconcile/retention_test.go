package reconcile

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

func TestRetention(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		id                     string
		own, byPolicy, waiting time.Duration
		first                  uint64
		unread                 int64
		warns                  bool
	}{
		"no retention":                  {id: "0a", waiting: 100 * day, unread: 100},
		"well within the age":           {id: "0a", own: 10 * day, waiting: 7 * day, unread: 1},
		"near the age":                  {id: "0a", own: 10 * day, waiting: 9 * day, unread: 1, warns: true},
		"all is read":                   {id: "0a", own: 10 * day, waiting: 9 * day},
		"a broker policy's age":         {id: "0a", own: 10 * day, byPolicy: day, waiting: day, unread: 1, warns: true},
		"an unmarked stream keeps less": {id: "a", waiting: 6 * day, unread: 1, warns: true},
		"most of a shortened stream":    {id: "0a", first: 50, unread: 81, warns: true},
		"some of a shortened stream":    {id: "0a", first: 50, unread: 80},
	} {
		l := sharded(c.id, routing.Stream)
		l.Groups, l.Generation.Stream.MaxAge = map[string]string{"audit": "", "shop": ""}, c.own
		backlog := backend.Backlog{Messages: c.unread, Position: backend.Position{First: c.first, End: c.first + 100, NextTime: start.Add(-c.waiting)}}
		audit, shop := "count "+c.id+" for audit, ", "count "+c.id+" for shop"
		want := audit + shop + ", resolve " + status.RetentionNear
		if c.warns {
			want = audit + "raise " + status.RetentionNear + ", " + shop
		}
		got := round(&Retention{MaxAge: c.byPolicy}, viewOf(l), counting(map[string]backend.Backlog{"audit": backlog, "shop": backlog}))
		expect(t, name, got, want)
	}
	expect(t, "queues", round(&Retention{}, viewOf(sharded("0a", routing.Quorum)), nil), "resolve "+status.RetentionNear)
}
