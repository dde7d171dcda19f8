package bindings

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// pollInterval is how often bindings that are in use are read again.
	pollInterval = 2 * time.Second
	// Lifetime is how long a table counts, from when its reading began. It bounds how late a change past
	// the sidecars is noticed, and how long a bind waits for a sidecar that does not answer.
	Lifetime = 5 * time.Second
	// idleAfter ends the polls of an exchange that nobody publishes to.
	idleAfter = time.Minute
	// loadPatience is how long publishes wait for a table before they take the inlet.
	loadPatience = time.Second
	rereadPause  = 2 * time.Millisecond
)

// Watcher keeps a table for each exchange that a vhost's policies name under `from`. It is safe for concurrent use.
type Watcher struct {
	vhost *sharded.VHost
	// watched never changes.
	watched map[string]*Watched
	// listing lets one exchange at a time add to this writer's note.
	listing sync.Mutex
	version atomic.Uint64
}

// NewWatcher reads nothing until Start.
func NewWatcher(v *sharded.VHost) *Watcher {
	w := &Watcher{vhost: v, watched: map[string]*Watched{}}
	for _, name := range v.FromExchanges() {
		w.watched[name] = &Watched{watcher: w, name: name, due: wait.NewSignal(), names: []string{name}}
	}
	v.Notices.Asked = w.asked
	return w
}

// Start has each table read when it is first needed, and kept up to date while it is used.
func (w *Watcher) Start() {
	for _, x := range w.watched {
		w.vhost.Tasks.Go(func() { wait.Repeat(w.vhost.Ctx, x.due, pollInterval, x.refresh) })
	}
}

// Exchange returns nil for one that no policy names. It takes no lock.
func (w *Watcher) Exchange(name string) *Watched { return w.watched[name] }

// Version changes whenever a publish may reach other sharded queues than before.
func (w *Watcher) Version() uint64 { return w.version.Load() }

// Forget drops the tables of these exchanges, since a queue that may be bound to them has just got shards.
func (w *Watcher) Forget(exchanges []string) {
	for _, name := range exchanges {
		x := w.watched[name]
		x.mu.Lock()
		x.drop()
		x.mu.Unlock()
		w.version.Add(1)
	}
}

// Watched is one of those exchanges.
type Watched struct {
	watcher *Watcher
	name    string
	due     wait.Signal
	loaded  atomic.Pointer[loaded]
	used    atomic.Bool

	// usedAt belongs to the goroutine that refreshes.
	usedAt time.Time

	mu sync.Mutex
	// names lists the exchanges whose changes matter.
	names []string
	// last is what the latest table was made from.
	last []Exchange
	// drops counts the changes that a reading under way may have missed.
	drops int
	// awaited holds the changes that the API is yet to show.
	awaited []timedChange
	// loading is not nil while publishes wait for a table, which they do until patientUntil.
	loading      chan struct{}
	patientUntil time.Time
}

type loaded struct {
	table *Table
	// writer is the name under which the others tell this sidecar of changes.
	writer string
	until  time.Time
}

// Table returns nil while the bindings are not known.
func (x *Watched) Table() *Table {
	x.used.Store(true)
	if l := x.loaded.Load(); l != nil && time.Until(l.until) > 0 && l.writer == x.watcher.vhost.Log.Writer() {
		return l.table
	}
	return nil
}

// Load asks for a table. It returns a channel that closes when Table is worth another
// call, and how long to wait for that at most. With no time left, publishes take the inlet.
func (x *Watched) Load() (loading <-chan struct{}, left time.Duration) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.loading == nil {
		x.loading, x.patientUntil = make(chan struct{}), time.Now().Add(loadPatience)
		x.due.Raise()
	}
	return x.loading, time.Until(x.patientUntil)
}

func (x *Watched) drop() {
	x.drops++
	x.loaded.Store(nil)
}

func (x *Watched) refresh() {
	v := x.watcher.vhost
	if x.used.Swap(false) {
		x.usedAt = time.Now()
	}
	if time.Since(x.usedAt) > idleAfter {
		x.stopWaiting(nil)
		return
	}
	ctx, cancel := context.WithTimeout(v.Ctx, Lifetime)
	defer cancel()
	done, err := x.load(ctx)
	for !done && err == nil {
		wait.Sleep(ctx, rereadPause)
		done, err = x.load(ctx)
	}
	x.stopWaiting(err)
	for name, l := range v.State().Layouts {
		switch policy := v.Policy(l.Kind, name); {
		case policy == nil || !slices.Contains(policy.From, x.name):
		case err == nil:
			v.Problems.Clear(status.BindingsUnknown, v.Name, name)
		default:
			v.Raise(status.BindingsUnknown, name, fmt.Sprintf("publishes to %q take the inlet, since its bindings cannot be read: %v", x.name, err),
				"let the sidecar reach the management API; nothing is lost meanwhile")
		}
	}
}

// stopWaiting wakes the publishes that wait. After a failure, later ones do not wait at all.
func (x *Watched) stopWaiting(failure error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.loading != nil {
		close(x.loading)
	}
	x.loading, x.patientUntil = nil, time.Time{}
	if failure != nil {
		x.loading = make(chan struct{})
	}
}

// load reads the bindings once. They count only if the control log named this writer as their user
// before the reading began, and no change was announced meanwhile.
func (x *Watched) load(ctx context.Context) (done bool, err error) {
	x.mu.Lock()
	names, drops := x.names, x.drops
	x.mu.Unlock()
	writer, err := x.watcher.list(ctx, names)
	if err != nil {
		return false, err
	}
	began := time.Now()
	exchanges, err := x.read(ctx)
	if err != nil {
		return false, err
	}
	table := NewTable(exchanges)

	x.mu.Lock()
	defer x.mu.Unlock()
	x.names = nil
	for _, read := range exchanges {
		x.names = append(x.names, read.Name)
	}
	x.awaited = slices.DeleteFunc(x.awaited, func(c timedChange) bool { return c.showsIn(exchanges) || began.Sub(c.at) > apiLag })
	if drops != x.drops || len(x.awaited) > 0 || !containsAll(names, x.names) {
		return false, nil
	}
	if !reflect.DeepEqual(exchanges, x.last) {
		x.watcher.version.Add(1)
	}
	x.last = exchanges
	x.loaded.Store(&loaded{table, writer, began.Add(Lifetime)})
	return true, nil
}

func containsAll(list, wanted []string) bool {
	return !slices.ContainsFunc(wanted, func(name string) bool { return !slices.Contains(list, name) })
}

// list makes sure that the control log names this writer as a user of some exchanges.
func (w *Watcher) list(ctx context.Context, exchanges []string) (writer string, err error) {
	w.listing.Lock()
	defer w.listing.Unlock()
	log := w.vhost.Log
	if err := log.Register(ctx); err != nil {
		return "", err
	}
	writer = log.Writer()
	if containsAll(log.State().Routed(writer), exchanges) {
		return writer, nil
	}
	var all []string
	for _, x := range w.watched {
		x.mu.Lock()
		all = append(all, x.names...)
		x.mu.Unlock()
	}
	return writer, log.Append(ctx, layout.RoutedNote(writer, all))
}

// read follows the exchange to all that it can reach.
func (x *Watched) read(ctx context.Context) ([]Exchange, error) {
	v := x.watcher.vhost
	client := v.Management.IfReachable(ctx)
	if client == nil {
		return nil, errors.New(v.Management.WhyUnreachable())
	}
	exchanges, bindings := []Exchange{{Name: x.name}}, 0
	for i := 0; i < len(exchanges); i++ {
		// The default exchange, which may be an alternate one, has no bindings to read.
		if exchanges[i].Name == "" {
			continue
		}
		var err error
		exchanges[i].Routing, err = client.Routing(ctx, v.Name, exchanges[i].Name)
		if err != nil {
			return nil, err
		}
		for _, name := range exchanges[i].leadsTo() {
			if len(exchanges) <= maxExchanges && !slices.ContainsFunc(exchanges, func(known Exchange) bool { return known.Name == name }) {
				exchanges = append(exchanges, Exchange{Name: name})
			}
		}
		bindings += len(exchanges[i].Bindings)
		if len(exchanges) > maxExchanges || bindings > maxBindings {
			return nil, fmt.Errorf("it leads to more than %d exchanges, or %d bindings", maxExchanges, maxBindings)
		}
	}
	return exchanges, nil
}
