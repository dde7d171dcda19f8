// Package budget bounds the bytes of messages that a sidecar holds.
package budget

import (
	"sync"
	"sync/atomic"
)

// Stuck queues must not stop the rest. So accounts above their floor leave a
// reserve to those below it, and when even that is spent each still has a trickle.
const (
	floor        = 256 << 10
	reserveShare = 8
	trickle      = 8 << 10
)

// Budget is the one limit that all accounts share.
type Budget struct {
	limit   int64
	used    atomic.Int64
	waiting atomic.Bool

	mu    sync.Mutex
	freed chan struct{}
}

// New returns a budget of limit bytes.
func New(limit int64) *Budget { return &Budget{limit: limit, freed: make(chan struct{})} }

// Used returns the bytes held now.
func (b *Budget) Used() int64 { return b.used.Load() }

// Account opens a share of the budget for one source of messages.
func (b *Budget) Account() *Account { return &Account{budget: b} }

// Account counts what one source holds. The source waits for room, takes in a
// message or a batch, and adds its size, so it overshoots by that much at most.
type Account struct {
	budget *Budget
	used   atomic.Int64
}

// Add charges n bytes, or frees them when n is negative. It never blocks.
func (a *Account) Add(n int) {
	b := a.budget
	a.used.Add(int64(n))
	b.used.Add(int64(n))
	if n < 0 && b.waiting.CompareAndSwap(true, false) {
		b.mu.Lock()
		close(b.freed)
		b.freed = make(chan struct{})
		b.mu.Unlock()
	}
}

// HasRoom reports whether the account may take more. No account grows past
// what it would leave free, so a single one stops short of half the budget.
func (a *Account) HasRoom() bool {
	b := a.budget
	used, free := a.used.Load(), b.limit-b.used.Load()
	return used < free-b.limit/reserveShare || used < floor && free > 0 || used < trickle
}

// Share is what the account may hold in all, as long as the others hold what they do now.
func (a *Account) Share() int {
	b := a.budget
	others := b.used.Load() - a.used.Load()
	return int(max((b.limit-b.limit/reserveShare-others)/2, min(floor, b.limit-others), trickle))
}

// Used returns the bytes that the account holds.
func (a *Account) Used() int { return int(a.used.Load()) }

// MayOverdraw reports whether the account may take in what was asked for while it had
// room. That lets it reach half as much again as its share.
func (a *Account) MayOverdraw() bool {
	return a.HasRoom() || a.Used() < a.Share()*3/2 && a.budget.Used() < a.budget.limit
}

// Wait blocks until the account has room, and is false if cancel closed first.
func (a *Account) Wait(cancel <-chan struct{}) bool {
	b := a.budget
	for !a.HasRoom() {
		b.mu.Lock()
		freed := b.freed
		b.mu.Unlock()
		b.waiting.Store(true)
		if a.HasRoom() {
			break
		}
		select {
		case <-freed:
		case <-cancel:
			return false
		}
	}
	return true
}
