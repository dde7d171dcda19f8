package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// batchSize is small, so that a forwarder often holds more than it is sending.
const batchSize = 4

// forwarder is the consumer of an inlet. It republishes one batch at a time.
type forwarder struct {
	*pool
	consumer consumerpool.Consumer
	batch    []*consumerpool.Message
	sending  bool
}

func newForwarder(m *member) *forwarder {
	f := &forwarder{pool: newPool(m, false)}
	f.consumer.Outlet = f
	f.Attach(&f.consumer)
	return f
}

func (f *forwarder) isActive() bool {
	return slices.ContainsFunc(f.Sets(), func(set *consumerpool.ShardSet) bool { return len(set.Claim().Active) > 0 })
}

func (f *forwarder) Offer(m *consumerpool.Message) bool {
	if f.sending || len(f.batch) == batchSize {
		return false
	}
	f.batch = append(f.batch, m)
	if len(f.batch) == 1 {
		f.member.after(0, f.forward)
	}
	return true
}

func (f *forwarder) forward() {
	m := f.member
	f.sending = true
	if !m.writer.registered || m.layout().ReadsExternal() {
		m.after(200*ms, func() { f.settle(consumerpool.Unseen) })
		return
	}
	unconfirmed, outcome := len(f.batch), consumerpool.Acked
	for _, pooled := range f.batch {
		from := f.sources[pooled]
		m.judge.forwarded(from)
		m.publishToShard(entry{message: from.message, redelivered: pooled.Redelivered}, func(stored bool) {
			confirmLost := m.mishap(0.02)
			if !stored || confirmLost {
				outcome = consumerpool.Returned
			}
			unconfirmed--
			if unconfirmed == 0 {
				f.settle(outcome)
			}
		})
	}
}

func (f *forwarder) settle(outcome consumerpool.Outcome) {
	for _, pooled := range f.batch {
		if outcome == consumerpool.Returned {
			f.sources[pooled].message.duplicated = true
		}
		f.Settle(consumerpool.Settlement{Message: pooled, Outcome: outcome}, f.member.now())
	}
	f.batch, f.sending = nil, false
	f.Resume(&f.consumer)
}
