package migration

import (
	"context"
	"errors"

	"github.com/shardproxy/shardproxy/internal/layout"
)

func (m *Migrator) restoreQueue(context.Context, *screen) error {
	if !m.Queue.Layout().HasRealQueue() {
		return errors.New("an exchange layout cannot be unsharded yet")
	}
	return nil
}

func (m *Migrator) finish(ctx context.Context, _ *screen) error {
	for _, g := range m.Queue.Layout().Kept {
		if err := m.append(ctx, layout.Record{Type: layout.TypeRelease, Generation: g.ID}); err != nil && !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	if len(pluginInlets(m.Queue.Layout())) > 0 {
		return errors.New("the plugin's queues cannot be removed yet")
	}
	return nil
}
