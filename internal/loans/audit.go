package loans

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// A statement goes both into the control log, which works with gossip cut, and into
// gossip, which works during an alarm. Without one, a new reader waits for the borrower to leave.

// noteTimeout bounds each use of the control log.
const noteTimeout = 2 * time.Second

// State makes a statement known. It may fail, and only speed then suffers.
func (g *Registration) State(ctx context.Context, statement consumerpool.Statement) {
	r, key := g.registry, g.place.notes+g.borrower
	// Nothing in a statement can fail to encode.
	encoded, _ := json.Marshal(statement)
	r.Peers.SetBulletin(key, encoded)
	if !r.Log.Blocked() {
		ctx, cancel := context.WithTimeout(ctx, noteTimeout)
		defer cancel()
		_ = r.Log.Save(ctx, key, encoded)
	}
}

// statements returns the latest that this member has heard from each borrower.
func (r *Registry) statements(place Place) map[string]consumerpool.Statement {
	latest := map[string]consumerpool.Statement{}
	consider := func(key string, encoded []byte) {
		var s consumerpool.Statement
		if !strings.HasPrefix(key, place.notes) || json.Unmarshal(encoded, &s) != nil {
			return
		}
		if s.Report.Number > latest[s.Borrower].Report.Number {
			latest[s.Borrower] = s
		}
	}
	for key, note := range r.Log.State().Notes {
		consider(key, note)
	}
	r.Peers.EachBulletin(consider)
	return latest
}

// Auditor makes the audits of one reader, one at a time.
type Auditor struct {
	Registry *Registry
	Place    Place
	// hadBorrowers says that the last count found some.
	hadBorrowers bool
}

// Audit asks the broker about the missing borrowers. With none missing, it counts all that are registered.
func (a *Auditor) Audit(ctx context.Context, missing []string) (found consumerpool.Audit, err error) {
	r := a.Registry
	// The order matters: a borrower that had stated before the count, and is there after it, was counted.
	stated := slices.Collect(maps.Keys(r.statements(a.Place)))
	if len(missing) == 0 {
		found.Registered, err = a.count(ctx)
		if err != nil {
			return found, err
		}
	}
	found.Present = map[string]bool{}
	for _, borrower := range slices.Compact(slices.Sorted(slices.Values(append(stated, missing...)))) {
		// A count of 0 proves nothing here, since the node of the shard's queue may be down.
		consumers, err := r.consumersOf(ctx, a.Place.queueOf(borrower))
		if err != nil {
			return found, err
		}
		found.Present[borrower] = consumers > 0
	}
	if slices.ContainsFunc(missing, func(borrower string) bool { return !found.Present[borrower] }) {
		// A borrower's last statement has its last acks. Without it, those messages come again.
		ctx, cancel := context.WithTimeout(ctx, noteTimeout)
		defer cancel()
		_ = r.Log.Sync(ctx)
	}
	for borrower, statement := range r.statements(a.Place) {
		present, checked := found.Present[borrower]
		if checked {
			found.Statements = append(found.Statements, statement)
		}
		if checked && !present {
			r.Tell(layout.Note{Key: a.Place.notes + borrower})
		}
	}
	return found, nil
}

// count tries to delete the shard's queue unless it has consumers. As a rule there is no
// such queue, and a passive declare would then leave an error in the broker's log.
func (a *Auditor) count(ctx context.Context) (registered int, err error) {
	if !a.hadBorrowers && a.Registry.Topology.DeleteUnused(ctx, a.Place.queue) == nil {
		return 0, nil
	}
	registered, err = a.Registry.consumersOf(ctx, a.Place.queue)
	a.hadBorrowers = registered > 0
	return registered, err
}

// consumersOf counts none on a queue whose node is down, since the broker has cancelled them.
func (r *Registry) consumersOf(ctx context.Context, queue string) (int, error) {
	shown, err := r.Topology.Inspect(ctx, queue)
	if errors.Is(err, rabbit.ErrNoQueue) || errors.Is(err, rabbit.ErrQueueDown) {
		return 0, nil
	}
	return shown.Consumers, err
}
