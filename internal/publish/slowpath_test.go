package publish

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"

	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
)

func TestSlowPathEndsAfterItsLastConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		member := &sharded.Member{Problems: status.Problems{Logger: slog.New(slog.DiscardHandler)}}
		q := &Queue{Queue: &sharded.Queue{VHost: &sharded.VHost{Member: member}, Name: "orders"}}
		connection, disconnect := context.WithCancel(t.Context())
		defer disconnect()
		q.NoGrant(connection)
		for review, want := range []int{1, 1, 1, 1, 0} {
			if review == 3 {
				disconnect()
				synctest.Wait()
			}
			q.ReviewSlowPath()
			if problems := member.Problems.List(); len(problems) != want {
				t.Errorf("after review %d, the problems are %v", review, problems)
			}
		}
	})
}
