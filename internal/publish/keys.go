package publish

import (
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/status/hotkeys"
	"github.com/shardproxy/shardproxy/routing"
)

// keylessSample is how many publishes make one verdict on their keys.
const keylessSample = 50

var keySeed = maphash.MakeSeed()

// keyWatch follows the keys of what takes one route.
type keyWatch struct {
	// While consumers read the queue, their readers count the keys.
	attended atomic.Bool

	mu sync.Mutex
	// backlog counts the keys that were published since the last consumer left. It does not fade, as they stay.
	backlog *hotkeys.Sketch

	// These belong to ReviewKeys. The counts are the route's at the last verdict.
	published     uint64
	keyless       uint32
	mostlyKeyless bool
}

func (w *keyWatch) add(key string, shard int) {
	if w.attended.Load() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.backlog == nil {
		w.backlog = hotkeys.New()
	}
	w.backlog.Add(maphash.String(keySeed, key), key, shard)
}

// HotKeys are those that this member has published while the queue had no consumer, out of a total.
func (q *Queue) HotKeys() (keys []status.HotKey, total uint64) {
	w := &q.Route().keys
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.backlog == nil {
		return nil, 0
	}
	return w.backlog.Top()
}

// ReviewKeys is for one goroutine to call, several times a second.
func (q *Queue) ReviewKeys() {
	r := q.Route()
	attended := q.Attended() && !q.IsPaused(q.DefaultGroupName())
	r.keys.attended.Store(attended)
	if attended {
		r.keys.mu.Lock()
		r.keys.backlog = nil
		r.keys.mu.Unlock()
	}
	if q.reviewed != r {
		q.reviewed = r
		q.Resolve(status.MostlyKeyless)
	}
	if r.Generation != nil {
		r.reviewKeyless()
	}
}

// reviewKeyless raises a problem when most publishes have no key, and ends it when few are left.
func (r *Route) reviewKeyless() {
	q, w, keyless := r.Queue, &r.keys, r.keyless.Load()
	if keyless == w.keyless && !w.mostlyKeyless {
		return
	}
	var published uint64
	for i := range r.published {
		published += r.published[i].Load()
	}
	all, without, ordered := published-w.published, uint64(keyless-w.keyless), q.Layout().Order != routing.OrderNone
	if all < keylessSample && ordered {
		return
	}
	was := w.mostlyKeyless
	w.published, w.keyless, w.mostlyKeyless = published, keyless, ordered && (2*without > all || was && 4*without > all)

	// The note is for doctor, which cannot ask the sidecars.
	log := q.VHost.Log
	note := layout.Note{Key: layout.KeylessKey(log.Writer(), r.Generation.ID)}
	switch {
	case w.mostlyKeyless:
		q.Raise(status.MostlyKeyless, fmt.Sprintf("%d of the last %d messages have no key under %q, so they are spread with no order", min(without, all), all, r.Generation.Key),
			"try the key on a sample with `shardproxy route` or `advise`, then run `shardproxy reshard NAME --key SPEC`; if order does not matter, set `order: none`")
		if !was || log.Peek(note.Key) == nil && len(q.VHost.Unsent()) == 0 {
			note.Value = []byte{1}
			q.VHost.Tell(note)
		}
	case was:
		q.Resolve(status.MostlyKeyless)
		q.VHost.Tell(note)
	}
}
