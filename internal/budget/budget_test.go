package budget

import (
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
	for _, want := range []int{4 << 20, 2 << 20, 1 << 20} {
		if got := fill(b.Account()); got != want {
			t.Errorf("an account took %d, want %d", got, want)
		}
	}
	if b.Used() != 7<<20 {
		t.Errorf("used %d", b.Used())
	}
	b.Account().Add(64 << 20)
	if got := fill(b.Account()); got != floor {
		t.Errorf("beside a stuck account one took %d, want the floor", got)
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
