package consume

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/loans"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
)

// The holder's side of loans.

func placeOf(shard *consumerpool.Shard) loans.Place {
	set := shard.Set
	return loans.PlaceOf(set.Source.ID, set.Source.Names[shard.Index], set.Position)
}

// Lend serves a borrower until its link ends. It returns at once if the shard is not lent now.
func (r *Readers) Lend(link *loans.ToBorrower, request loans.Request) {
	var borrower *consumerpool.Borrower
	var keySpec string
	r.Do(func(pool *consumerpool.Group) {
		at := slices.IndexFunc(pool.Sets(), func(set *consumerpool.ShardSet) bool { return set.Name == request.Set })
		if at >= 0 && request.Shard >= 0 && request.Shard < len(pool.Sets()[at].Shards) {
			borrower, keySpec = pool.Sets()[at].Shards[request.Shard].Admit(request.ID, request.Member, link.Send)
		}
	})
	if borrower == nil {
		return
	}
	loans.Welcome(link, keySpec)
	link.Run(func(reports []consumerpool.Report) {
		r.Do(func(*consumerpool.Group) {
			for _, report := range reports {
				borrower.Receive(report, time.Now())
			}
		})
	})
	r.Do(func(*consumerpool.Group) { borrower.Cut() })
}

// Lends reports whether other members have messages of these readers.
func (r *Readers) Lends() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pool.Lends()
}

// WriteOffLoans lets the readers close without waiting for other members' apps.
func (r *Readers) WriteOffLoans() { r.Do((*consumerpool.Group).WriteOffLoans) }

// Audit implements consumerpool.Lending.
func (h *host) Audit(subscription *consumerpool.Subscription, missing []string) {
	q, shard := h.queue, subscription.Shard()
	s := sourceOf(shard.Set).state[shard.Index].sink
	q.VHost.Tasks.Go(func() {
		ctx, cancel := context.WithTimeout(q.VHost.Ctx, sharded.CallTimeout)
		defer cancel()
		found, err := s.auditor.Audit(ctx, missing)
		found.Failed = err != nil
		s.Do(func(*consumerpool.Group) {
			subscription.Audited(found, time.Now())
			s.noteAudit(err)
		})
	})
}

// noteAudit reports a broker that keeps a reader from finding out what it may deliver.
func (s *sink) noteAudit(err error) {
	failing := s.failedAudits > failuresBeforeProblem
	switch {
	case err == nil:
		s.failedAudits = 0
		if failing {
			s.queue.Resolve(status.ReaderFailing)
		}
	case failing && s.queue.Ctx.Err() == nil:
		s.queue.Raise(status.ReaderFailing, fmt.Sprintf("cannot ask the broker who has borrowed from %q: %v", s.source.shards.Names[s.shard], err),
			"it is tried again until it works")
	default:
		s.failedAudits++
	}
}
