package control

import (
	"context"
	"sync"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/loans"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

// during returns a context that ends when the layout no longer meets a condition.
func (q *Queue) during(holds func(*layout.Layout) bool) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(q.Ctx)
	q.VHost.Tasks.Go(func() {
		defer cancel()
		_ = q.Await(ctx, func(l *layout.Layout) bool { return !holds(l) })
	})
	return ctx, cancel
}

// pumps reads shards for a job of this member's own.
type pumps struct {
	backend.Source
	queue    *Queue
	shards   backend.Shards
	position string
	account  *budget.Account
}

func (q *Queue) newPumps(shards backend.Shards, group string) *pumps {
	p := &pumps{queue: q, shards: shards, position: q.Layout().Position(&shards, group), account: q.VHost.Budget.Account()}
	p.Source = read.NewSource(q.Queue, shards, backend.SourceOptions{
		Account: p.account, Position: p.position, Blocked: func(shard int, reason string) { q.Backlog.SetBlocker(shards.Names[shard], reason) },
	})
	return p
}

func (p *pumps) open(shard int) *read.Pump {
	var unseen func()
	if p.shards.External {
		// Bindings go on filling such a queue, so the pump may well hand something back.
		key := read.NoteKey(p.queue.Layout(), &p.shards, shard, p.position)
		unseen = func() { read.LeaveNote(p.queue.VHost, key, read.Note{}) }
	}
	return read.OpenPump(p.Source, shard, p.account, unseen)
}

// isOver reports whether a shard is empty. A lent message may have expired there while a borrower's app still holds its key.
func (p *pumps) isOver(ctx context.Context, pump *read.Pump, shard int) bool {
	if empty, _ := pump.IsEmpty(ctx); !empty {
		return false
	}
	auditor := loans.Auditor{Registry: p.queue.VHost.Loans, Place: loans.PlaceOf(p.shards.ID, p.shards.Names[shard], p.position)}
	audit, err := auditor.Audit(ctx, nil)
	return err == nil && audit.Registered == 0
}

func (p *pumps) close() {
	p.Close()
	for _, name := range p.shards.Names {
		p.queue.Backlog.SetBlocker(name, "")
	}
}

// findEnds carries out reconcile.FindEnds. What fails is tried again at the change's next turn.
func (q *Queue) findEnds(wanted layout.Read) {
	l := q.Layout()
	if !l.IsLeaving(wanted.Generation, wanted.Round) {
		return
	}
	ctx, cancel := q.during(func(l *layout.Layout) bool { return l.IsLeaving(wanted.Generation, wanted.Round) })
	defer cancel()
	// A shard that a consumer's reader took first must not hold up the next search for good.
	ctx, cancel = context.WithTimeout(ctx, sharded.CallTimeout)
	defer cancel()
	pumps := q.newPumps(l.ShardsOf(&l.Leaving(wanted.Generation).Generation), wanted.Group)
	defer pumps.close()
	var searches sync.WaitGroup
	for _, shard := range wanted.Shards {
		searches.Go(func() {
			pump := pumps.open(shard)
			defer func() { _ = pump.Close() }()
			if !pumps.isOver(ctx, pump, shard) {
				return
			}
			found := wanted
			found.Shards = []int{shard}
			pump.TellEnd(q.VHost, &pumps.shards, found)
			// The reader stays until the log has the record, so that no other reads past the end first.
			_ = q.Await(ctx, func(l *layout.Layout) bool {
				old := l.Leaving(wanted.Generation)
				return old == nil || old.Done(wanted.Group, shard) >= wanted.Round
			})
		})
	}
	searches.Wait()
}
