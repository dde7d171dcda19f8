package settings

import (
	"context"
	"reflect"
	"strings"
	"sync"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// In a vhost with no more layouts than this, listing the queues is cheap enough for each first use.
const fewLayouts = 16

// strays remembers a listing of the vhost's shards. The broker goes through all its queues
// for one, and shards lose their layout only with the control log.
type strays struct {
	mu sync.Mutex
	// secret and restored tell the log under which the listing was made.
	secret   string
	restored *layout.Restored
	queues   []management.Listed
}

// PossibleOrphans lists queues with this stem. Among them are all its shards that belong to no layout.
func (r *Reader) PossibleOrphans(ctx context.Context, client *management.Client, stem string) ([]management.Listed, error) {
	s, state := &r.strays, r.vhost.Log.State()
	if len(state.Layouts) <= fewLayouts {
		return client.QueuesContaining(ctx, r.vhost.Name, stem)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.secret != string(state.Secret) || !reflect.DeepEqual(s.restored, state.Restored) {
		queues, err := client.QueuesContaining(ctx, r.vhost.Name, routing.Prefix)
		if err != nil {
			return nil, err
		}
		s.secret, s.restored, s.queues = string(state.Secret), state.Restored, queues
	}
	var found []management.Listed
	for _, queue := range s.queues {
		if strings.HasPrefix(queue.Name, stem) {
			found = append(found, queue)
		}
	}
	return found, nil
}
