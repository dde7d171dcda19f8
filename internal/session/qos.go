package session

import (
	"context"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// sharedPrefetch is a channel's global qos. Queues take from it without the connection's lock.
type sharedPrefetch struct {
	// limit is 0 for none. taken counts the sharded consumers' messages that are not settled.
	limit, taken atomic.Int64
	// inDoubt is set until it is known whether the broker honours the latest limit.
	inDoubt bool
}

func (s *sharedPrefetch) take() bool {
	for {
		taken, limit := s.taken.Load(), s.limit.Load()
		if limit > 0 && taken >= limit {
			return false
		}
		if s.taken.CompareAndSwap(taken, taken+1) {
			return true
		}
	}
}

// qos handles basic.qos. The broker gets it too, for the channel's other consumers.
func (ch *receiver) qos(frame wire.Frame, m *wire.BasicQos) (err error) {
	if m.Global {
		ch.shared.limit.Store(int64(m.PrefetchCount))
	} else {
		// As on the broker, a limit for each consumer lifts the shared one.
		ch.prefetch = int(m.PrefetchCount)
		ch.shared.limit.Store(0)
	}
	ch.shared.inDoubt = m.Global
	ch.relayRequest(frame, false)
	if len(ch.consumers) > 0 {
		err = ch.checkGlobalQos()
	}
	ch.offerCredit()
	return err
}

// checkGlobalQos follows a broker that takes a shared prefetch for each consumer's own.
func (ch *receiver) checkGlobalQos() error {
	if !ch.shared.inDoubt {
		return nil
	}
	var permitted bool
	err := ch.conn.callUnlocked(func(ctx context.Context) (err error) {
		permitted, err = ch.conn.vhost.Settings.PermitsGlobalQos(ctx)
		return err
	})
	if err == nil && !permitted {
		ch.prefetch = int(ch.shared.limit.Swap(0))
	}
	ch.shared.inDoubt = false
	return err
}

// offerCredit has the consumers that the shared prefetch held back try again.
func (ch *receiver) offerCredit() {
	for _, k := range ch.consumers {
		k.mailbox.Arrived()
	}
}
