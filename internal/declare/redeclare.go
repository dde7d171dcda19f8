package declare

import (
	"context"
	"errors"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/status"
)

// Queue follows an app's declare of a queue that has a layout. The app's
// arguments are new to the layout when something else came first, or when the
// real queue was deleted and declared again behind our back.
func Queue(ctx context.Context, q *control.Queue, use Use) error {
	if !BrokerAnswers(q) && use.wantsSingleActive() {
		return ErrSingleActive
	}
	for _, readers := range q.Readers() {
		readers.Retry()
	}
	for {
		l := q.Layout()
		if l.Declared != nil && layout.Inequivalent(l.Declared.Arguments, use.Declared.Arguments) == "" {
			return nil
		}
		err := adoptDeclaration(ctx, q, l, use)
		if errors.Is(err, layout.ErrBusy) {
			q.Raise(status.SettingsUnknown, "the app's queue arguments cannot reach the shards while a layout change is under way",
				"they are applied at the first declare after it")
			return nil
		}
		if !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
}

func adoptDeclaration(ctx context.Context, q *control.Queue, l *layout.Layout, use Use) error {
	v, spec := q.Control, l.Spec
	spec.Declared = use.Declared
	if l.Declared != nil {
		// The queue was made anew, so what the last one had says nothing about it.
		spec.Arguments = nil
	}
	if _, err := v.Settings.Read(ctx, use.Name, use.Policy, &spec); err != nil {
		return err
	}
	reshape := reconcile.Redeclared(l, use.Policy, spec)
	if reshape == nil {
		return v.Log.Append(ctx, layout.Amend{Queue: q.Name, Spec: &spec})
	}
	awaitSettled(ctx, q)
	if err := v.Reshape(ctx, *reshape); err != nil {
		return err
	}
	awaitSettled(ctx, q)
	return nil
}
