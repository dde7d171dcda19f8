package engine

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
)

func troubledVHost() *VHost {
	return &VHost{engine: &Engine{problems: problems{logger: slog.New(slog.DiscardHandler)}}}
}

func shows(v *VHost, code, queue string) bool {
	return slices.ContainsFunc(v.engine.problems.list(), func(p status.Problem) bool { return p.Code == code && p.Queue == queue })
}

func TestCommonProblemHidesNoOther(t *testing.T) {
	v := troubledVHost()
	v.raise(problemReader, "earlier", "", "")
	for i := range 1000 {
		v.NotSharded(fmt.Sprint("reply-", i), layout.IsExclusive)
	}
	v.raise(problemInlet, "later", "", "")
	if !shows(v, problemReader, "earlier") || !shows(v, problemInlet, "later") || !shows(v, problemNotSharded, "reply-999") {
		t.Errorf("the problems are %v", v.engine.problems.list())
	}
	if kept := len(v.engine.problems.list()); kept != maxProblemsPerCode+2 {
		t.Errorf("%d problems are kept", kept)
	}
}

func TestSlowPathEndsAfterItsLastConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &Queue{vhost: troubledVHost(), name: "orders"}
		connection, disconnect := context.WithCancel(t.Context())
		defer disconnect()
		q.NoGrant(connection)
		for review, want := range []bool{true, true, true, true, false} {
			if review == 3 {
				disconnect()
				synctest.Wait()
			}
			if q.reviewSlowPath(); shows(q.vhost, problemNoGrant, "orders") != want {
				t.Errorf("after review %d, the problems are %v", review, q.vhost.engine.problems.list())
			}
		}
	})
}
