package queue

import (
	"errors"
	"time"
)

// The broker sends a whole prefetch window, whatever its size in bytes, and
// drops a connection on which one write has waited for 30 s. That would take
// from the apps what they hold. So a link that is out of budget pauses only for
// a while, and then sheds: it reads on and forgets what it has no room for. The
// broker still has those messages, and sends them again to the next reader.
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
	"lower the policy's prefetch or raise memory")

// intake decides how long a link may pause, and which messages it keeps.
type intake struct {
	stallLimit time.Duration
	stalled    time.Duration
	progress   int
	overdraft  int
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

// keeps is called under the reader's lock. Once one message is shed, all that
// follow it must be, or they would overtake it.
func (r *reader) keeps(size int) bool {
	if r.link.admit(size) && r.shed == 0 {
		return true
	}
	r.shed++
	if r.shed == 1 {
		r.source.logger().Warn(errShed.Error(), "vhost", r.source.VHost, "shard", r.queue)
	}
	r.noteSettled()
	return false
}

// noteSettled is called under the reader's lock.
func (r *reader) noteSettled() {
	if r.shed > 0 && r.window.Len() == r.shed {
		r.spent.Raise()
	}
}

// endWhenSpent ends a reader that has shed messages, once all that it passed on
// is settled and there is room for more.
func (r *reader) endWhenSpent() {
	select {
	case <-r.spent:
		if r.link.account.Wait(r.ctx.Done()) {
			r.stop(errShed)
		}
	case <-r.ctx.Done():
	}
}
