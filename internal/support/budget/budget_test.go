package budget

import (
	"context"
	"runtime/debug"
	"sync"
	"testing"
	"testing/synctest"
)

func fill(a *Account) (held int) {
	for ; a.HasRoom(); held += 1024 {
		a.Add(1024)
	}
	return held
}

func TestEachAccountLeavesRoomForTheNext(t *testing.T) {
	b := New(8 << 20)
	for _, want := range []int{7 << 19, 7 << 18, 7 << 17} {
		if got := fill(b.Account()); got != want {
			t.Errorf("an account took %d, want %d", got, want)
		}
	}
	if b.Used() != 49<<17 {
		t.Errorf("used %d", b.Used())
	}
}

func TestManyStuckAccountsStayNearTheLimit(t *testing.T) {
	const limit, accounts = 96 << 20, 2000
	b := New(limit)
	for i := range accounts {
		if got := fill(b.Account()); got < trickle || i < 50 && got < floor {
			t.Fatalf("beside %d stuck accounts, one could take only %d", i, got)
		}
	}
	if b.Used() > limit+accounts*trickle {
		t.Errorf("they hold %d of %d", b.Used(), limit)
	}
}

func TestHeapLimitYieldsToWhatIsLive(t *testing.T) {
	const budget = 96 << 20
	if got := heapLimit(budget, budget); got > 180<<20 || got < budget*3/2 {
		t.Errorf("with the budget spent, the limit is %d MiB", got>>20)
	}
	if got := heapLimit(budget, 1<<30); got < 1<<30*5/4 {
		t.Errorf("with 1 GiB live, the limit of %d MiB leaves the collector no rest", got>>20)
	}
}

func TestLimitHeapLastsAsLongAsItsContext(t *testing.T) {
	for variable, limited := range map[string]bool{"": true, "1GiB": false} {
		t.Setenv("GOMEMLIMIT", variable)
		synctest.Test(t, func(t *testing.T) {
			before := debug.SetMemoryLimit(-1)
			ctx, cancel := context.WithCancel(t.Context())
			go LimitHeap(ctx, 96<<20)
			if synctest.Wait(); limited != (debug.SetMemoryLimit(-1) != before) {
				t.Errorf("with GOMEMLIMIT=%s the limit is %d", variable, debug.SetMemoryLimit(-1))
			}
			cancel()
			if synctest.Wait(); debug.SetMemoryLimit(-1) != before {
				t.Error("the limit stayed")
			}
		})
	}
}

func TestWaitEndsOnRoomOrCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(4 << 20)
		other, waiter := b.Account(), b.Account()
		other.Add(2 << 20)
		fill(waiter)
		result, cancel := make(chan bool, 1), make(chan struct{})
		go func() { result <- waiter.Wait(cancel) }()
		if synctest.Wait(); len(result) > 0 {
			t.Fatal("Wait returned with no room")
		}
		if other.Add(-1 << 20); !<-result {
			t.Error("another account's release gave no room")
		}
		fill(waiter)
		if close(cancel); waiter.Wait(cancel) {
			t.Error("a cancelled Wait reported room")
		}
	})
}

// A lost wake-up is a deadlock, which synctest reports.
func TestNoWakeUpIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(1 << 20)
		var group sync.WaitGroup
		for range 4 {
			account := b.Account()
			group.Go(func() {
				for range 1000 {
					account.Wait(nil)
					account.Add(floor)
					group.Go(func() { account.Add(-floor) })
				}
			})
		}
		if group.Wait(); b.Used() != 0 {
			t.Errorf("%d bytes are left", b.Used())
		}
	})
}
