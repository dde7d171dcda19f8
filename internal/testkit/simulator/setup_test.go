package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// useQueue makes the name a queue that has a backlog.
func (w *world) useQueue(backlog int) {
	w.broker.declare(queueName)
	w.broker.bind(queueName)
	for range backlog {
		w.broker.route(w.judge.newMessage(nil, w.IntN(orders)))
	}
}

// useExchange makes the name an exchange with no queue. Sidecars
// publish past one that hashes, and through one that does not.
func (w *world) useExchange() {
	w.policy.Kind, w.exchangeType = routing.KindExchange, pick(w, routing.ModulusHash, wire.Fanout)
}

// begin starts the sidecars and the publisher that has none.
func (w *world) begin(sidecars int) {
	for range sidecars {
		w.join()
	}
	w.publishOutside()
}

func (w *world) join() {
	m := w.startSidecar()
	for range 1 + w.IntN(2) {
		m.addApp()
	}
}

func (w *world) sidecars() []*member {
	return slices.DeleteFunc(slices.Clone(w.members), func(m *member) bool { return m.isCommand })
}

// settle waits, with no faults and no traffic, until the name has a layout that is at rest.
func (w *world) settle() {
	w.publishing = false
	w.rest(false, second)
	w.publishing = true
}

// calm ends the faults and the traffic, and leaves at least one app.
func (w *world) calm() {
	w.trace("calm")
	w.rough, w.publishing, w.onStep = false, false, nil
	w.join()
}
