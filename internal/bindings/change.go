package bindings

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
)

const (
	// apiLag is how long the management API, which may be on another node, gets to show a change.
	apiLag = 500 * time.Millisecond
	// maxAwaited bounds the changes that are looked for. Past it, the oldest is taken to show.
	maxAwaited = 256
)

// Change is a binding that an app has made or removed. With no destination, it has deleted the exchange.
type Change struct {
	Exchange    string `json:"exchange"`
	Destination string `json:"destination,omitempty"`
	ToExchange  bool   `json:"to_exchange,omitempty"`
	Key         string `json:"key,omitempty"`
	// HasArguments says that other bindings may look the same, as far as a Change tells.
	HasArguments bool `json:"has_arguments,omitempty"`
	Added        bool `json:"added,omitempty"`
}

type timedChange struct {
	Change
	at time.Time
}

// showsIn reports whether the exchanges may have been read after the change.
func (c *Change) showsIn(exchanges []Exchange) bool {
	at := slices.IndexFunc(exchanges, func(x Exchange) bool { return x.Name == c.Exchange })
	if at < 0 || c.Destination == "" || c.HasArguments && !c.Added {
		return true
	}
	return c.Added == slices.ContainsFunc(exchanges[at].Bindings, func(b management.Binding) bool {
		return b.Destination == c.Destination && b.ToExchange == c.ToExchange && b.RoutingKey == c.Key && c.HasArguments == (len(b.Arguments) > 0)
	})
}

// MustAnnounce reports whether any sidecar may route by the vhost's bindings.
func (w *Watcher) MustAnnounce() bool { return len(w.watched) > 0 || w.vhost.Log.State().HasRouters() }

// Announce returns when no sidecar routes by what the bindings were before a change. Each
// has then said so, or has died, or its table has run out.
func (w *Watcher) Announce(ctx context.Context, change Change) {
	if !w.MustAnnounce() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, Lifetime)
	defer cancel()
	w.changed(change)
	log := w.vhost.Log
	// A sidecar that lists the exchange after this reads the bindings after the change.
	if err := log.Sync(ctx); err != nil && !controllog.IsPermanent(err) {
		<-ctx.Done()
		return
	}
	// Nothing in a change can fail to encode.
	question, _ := json.Marshal(change)
	var asking errgroup.Group
	state := log.State()
	for _, writer := range state.Writers {
		if writer != log.Writer() && slices.Contains(state.Routed(writer), change.Exchange) {
			asking.Go(func() error { return w.vhost.Notices.Ask(ctx, writer, string(question)) })
		}
	}
	if asking.Wait() != nil {
		<-ctx.Done()
	}
}

func (w *Watcher) asked(question string) {
	var change Change
	if json.Unmarshal([]byte(question), &change) == nil {
		w.changed(change)
	}
}

func (w *Watcher) changed(change Change) {
	for _, x := range w.watched {
		x.changed(change)
	}
}

func (x *Watched) changed(change Change) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if !slices.Contains(x.names, change.Exchange) {
		return
	}
	// Each pod of an app binds its queue again when it starts, and the table can stay. A reading
	// under way cannot, since the binding may have gone with its queue just before.
	if repeated := change.Added && !change.HasArguments && change.showsIn(x.last); repeated {
		x.drops++
	} else {
		x.drop()
	}
	undone := change
	undone.Added = !change.Added
	x.awaited = slices.DeleteFunc(x.awaited, func(c timedChange) bool { return c.Change == undone })
	x.awaited = append(x.awaited[max(0, len(x.awaited)-maxAwaited):], timedChange{change, time.Now()})
}
