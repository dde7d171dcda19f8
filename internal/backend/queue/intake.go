package queue

import (
	"context"
	"errors"
	"sync"
	"time"
)

// Readers size their windows to fit the memory budget, but a window counts messages, and
// those can turn out larger than the ones before. A shared link must never pause, so there a
// reader sheds what does not fit: it reads on and forgets. The broker still has those
// messages, and sends them again to the next reader.
//
// From then on the source has a link of its own, which pauses instead. The broker drops a
// connection on which one write has waited for 30 s, and that would take from the apps
// what they hold. So even that link pauses only for a while, and then sheds.
const (
	// A link sheds once its pauses add up to stallLimit with less than
	// minProgress read, which is about what the sockets' buffers hold back.
	stallLimit  = 20 * time.Second
	minProgress = 4 << 20
	// shedBytes is how much it reads then, before it pauses again.
	shedBytes = 32 << 20
	// maxOverdraft is how far past the budget a link reads for a closing reader,
	// whose replies lie behind the other readers' messages. The rest is shed.
	maxOverdraft = 64 << 20
)

var errShed = errors.New("prefetched messages did not fit the memory budget, so the broker must send them again; " +
	"raise memory")

// intake decides how long a link may pause, and which messages it keeps.
type intake struct {
	stallLimit time.Duration
	stalled    time.Duration
	progress   int
	overdraft  int

	// The fields above belong to the reading goroutine.
	mu       sync.Mutex
	hurrying int
	endPause context.CancelFunc
}

// hurry counts the readers that need the broker's replies. The link does not pause while there are any.
func (in *intake) hurry(change int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.hurrying += change
	if in.endPause != nil {
		in.endPause()
	}
}

func (in *intake) hurried() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.hurrying > 0
}

func (l *link) pause(ctx context.Context) {
	in, account := &l.intake, l.pauser.Account
	for !account.HasRoom() && in.patience() > 0 && ctx.Err() == nil {
		began := time.Now()
		wait, cancel := context.WithTimeout(ctx, in.patience())
		in.mu.Lock()
		in.endPause = cancel
		in.mu.Unlock()
		if in.hurried() {
			cancel()
			return
		}
		account.Wait(wait.Done())
		cancel()
		in.stalled += time.Since(began)
	}
}

// patience is how long the next pause may last.
func (in *intake) patience() time.Duration { return in.stallLimit - in.stalled }

// admit reports whether to keep a message that was just read.
func (in *intake) admit(size int, hasRoom, hurried bool) bool {
	shedding := !hasRoom && in.patience() <= 0
	in.progress += size
	if in.progress >= shedBytes || in.progress >= minProgress && !shedding {
		in.stalled, in.progress = 0, 0
	}
	if hasRoom {
		in.overdraft = 0
		return true
	}
	if shedding || hurried && in.overdraft >= maxOverdraft {
		return false
	}
	in.overdraft += size
	return true
}

// fits reports whether there is room for a message that has just been read.
func (r *reader) fits(size int) bool {
	account, in := r.source.Account, &r.link.intake
	switch {
	case r.link.pauser != nil:
		hasRoom := account.HasRoom()
		return in.admit(size, hasRoom, !hasRoom && in.hurried())
	case r.source.overflowed.Load():
		// An overdraft here would leave no room to the readers that have moved to the source's own link.
		return account.HasRoom()
	}
	return account.MayOverdraw()
}

// keepOrShed is called under the reader's lock. Once one message is shed, all that
// follow it must be, or they would overtake it.
func (r *reader) keepOrShed(size int) (kept bool) {
	if r.fits(size) && r.shed == 0 {
		return true
	}
	r.noteShed()
	return false
}

func (r *reader) noteShed() {
	r.shed++
	if r.shed == 1 {
		r.source.overflowed.Store(true)
		r.source.logger().Warn(errShed.Error(), "vhost", r.source.VHost, "shard", r.queue)
	}
	r.noteSettled()
}

// noteSettled is called under the reader's lock.
func (r *reader) noteSettled() {
	if r.shed > 0 && r.window.Len() == r.shed && r.returns.state != gathering {
		r.spent.Raise()
	}
}
