package stream

import (
	"errors"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// Any member may take a step of a layout change, so several often take the same at once.
func TestRivalsMakeAndRemoveTheSameSuperStream(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 4)
	clients := []*Backend{f.client, f.newClient(), f.newClient()}
	together := func(what string, step func(*Backend) error) {
		var rivals errgroup.Group
		for _, client := range clients {
			rivals.Go(func() error { return step(client) })
		}
		rig.Check(t, what, rivals.Wait())
	}
	for range 3 {
		f.g.Base += "x"
		together("declare", func(c *Backend) error { return c.Make(t.Context(), &f.g, nil) })
		_, err := f.count("")
		rig.Check(t, "look at each partition", err)
		together("delete", func(c *Backend) error { return c.Delete(t.Context(), &f.g) })
		for _, name := range f.g.ShardNames() {
			if _, err := f.client.queries.forStream(t.Context(), name); !errors.Is(streamError(name, err), backend.ErrGone) {
				t.Errorf("%s after the delete: %v", name, err)
			}
		}
	}
}
