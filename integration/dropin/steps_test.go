package dropin_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// otherKey is the key of the messages on the queue that neither side shards.
const otherKey = "other"

// state is what the differential test must know to keep clear of documented differences.
type state struct {
	// manyKeys spreads messages over the shards. Which of them fill a prefetch
	// window or answer a get is then open (rowKeyOrder), so only runs with one
	// key have those.
	manyKeys bool
	// sharesQos has global qos, and so no deliveries but to sharded consumers (rowGlobalQos).
	sharesQos bool

	messages, consumers int
	exists              bool

	// The rest belongs to the channel.
	consumer, otherConsumer string
	exclusive               bool
	autoAck                 map[string]bool
	// unacked maps a body to its consumer. answered holds those that await a commit.
	unacked, answered map[string]string
	transactional     bool
	// uncommitted keeps queues and bindings as they are (rowCommitRouting).
	uncommitted bool
}

func (s *state) newChannel() {
	s.consumer, s.otherConsumer, s.exclusive, s.transactional, s.uncommitted = "", "", false, false, false
	s.autoAck, s.unacked, s.answered = map[string]bool{}, map[string]string{}, map[string]string{}
}

func (r *run) observe() {
	for _, d := range r.plain.deliveries {
		if !r.autoAck[d.consumer] {
			r.unacked[string(d.Body)] = d.consumer
		}
	}
	if slices.Contains(r.plain.cancels, r.consumer) {
		r.consumer, r.exclusive = "", false
	}
}

// heldByOthers reports whether any but the given consumer holds a sharded
// message, which would keep that key from it (rowKeyHolder).
func (r *run) heldByOthers(consumer string) bool {
	for _, held := range []map[string]string{r.unacked, r.answered} {
		for body, holder := range held {
			if holder != consumer && !strings.HasPrefix(body, otherKey) {
				return true
			}
		}
	}
	return false
}

func (r *run) oneIn(n int) bool { return r.random.IntN(n) == 0 }

func pick[T any](r *run, choices ...T) T { return choices[r.random.IntN(len(choices))] }

func (r *run) step() {
	if !r.exists && r.oneIn(3) && !r.uncommitted {
		r.declare()
	}
	pick(r,
		r.publish, r.publish, r.publish, r.publish, r.publish, r.publish, r.settle, r.settle, r.settle, r.settle, r.settle,
		r.consume, r.consume, r.consume, r.consumeOther, r.cancel, r.get, r.get, r.qos, r.qos, r.recover, r.selectMode,
		r.endTransaction, r.endTransaction, r.endTransaction, r.inspect, r.bind, r.purge, r.remove, r.mistake, r.close,
	)()
}

func (r *run) declare() {
	r.exists = r.both("declare", func(s *side) { s.request(s.declaration(), false) })
	r.awaitSharded(r.sharded.queue)
}

func (r *run) publish() {
	for range 1 + r.random.IntN(3) {
		r.messages, r.uncommitted = r.messages+1, r.transactional
		key, routed, toOther, count := "k", r.oneIn(3), r.oneIn(5), 1+r.random.IntN(3)
		if r.manyKeys {
			key = fmt.Sprint("k", r.random.IntN(5))
		}
		more := pick(r, with(wire.UserID, r.user.Name), with(wire.MessageID, "id"), with(wire.DeliveryMode, "\x02"))
		r.both(fmt.Sprintf("publish %d of %s, routed %t, to the other queue %t", count, key, routed, toOther), func(s *side) {
			for number := 3 * r.messages; number < 3*r.messages+count; number++ {
				switch {
				case toOther:
					s.send(keyed("", s.other, otherKey, number, more))
				case routed:
					s.send(keyed(s.exchange, "in.x", key, number, more))
				default:
					s.send(keyed("", s.queue, key, number, more))
				}
			}
		})
	}
}

func (r *run) settle() {
	settle := wire.Settle{Method: pick(r, wire.BasicAckID, wire.BasicAckID, wire.BasicNackID, wire.BasicRejectID)}
	settle.Requeue = settle.Method != wire.BasicAckID && r.oneIn(2)
	settle.Multiple = settle.Method != wire.BasicRejectID && r.oneIn(2)
	all, choice := settle.Multiple && r.oneIn(3), r.random.Uint64()
	bodies := slices.Sorted(maps.Keys(r.unacked))
	// A requeued message would wait for a former consumer to let go of its key.
	if settle.Requeue && r.consumer != "" && r.heldByOthers(r.consumer) || len(bodies) == 0 && !all {
		return
	}
	var body string
	if !all {
		body = bodies[choice%uint64(len(bodies))]
		upTo := func(s *side) []string {
			return slices.DeleteFunc(slices.Clone(bodies), func(other string) bool { return s.tags[other] > s.tags[body] })
		}
		// Tags follow the order across keys, which may differ (rowKeyOrder).
		if settle.Multiple = settle.Multiple && slices.Equal(upTo(r.plain), upTo(r.sharded)); settle.Multiple {
			bodies = upTo(r.plain)
		} else {
			bodies = []string{body}
		}
	}
	for _, body := range bodies {
		if r.transactional {
			r.answered[body] = r.unacked[body]
		}
		delete(r.unacked, body)
	}
	r.both(fmt.Sprintf("settle %q: %+v", body, settle), func(s *side) {
		settle.Tag = s.tags[body]
		s.settle(settle)
	})
}

func (r *run) consume() {
	r.consumers++
	m := wire.BasicConsume{Tag: fmt.Sprint("c", r.consumers), NoAck: r.oneIn(5), Exclusive: r.oneIn(5), NoWait: r.oneIn(4)}
	// Two consumers would take turns by key, not by message (rowKeyHolder).
	if refused := r.consumer != "" && (r.exclusive || m.Exclusive); !refused && (r.consumer != "" || r.heldByOthers(m.Tag)) {
		return
	}
	r.consumer, r.exclusive, r.autoAck[m.Tag] = m.Tag, m.Exclusive, m.NoAck
	r.both(fmt.Sprintf("consume %+v", m), func(s *side) {
		m.Queue = s.queue
		s.request(&m, m.NoWait)
	})
}

func (r *run) consumeOther() {
	if r.sharesQos || r.otherConsumer != "" {
		return
	}
	r.otherConsumer = otherKey
	r.both("consume the other queue", func(s *side) { s.request(&wire.BasicConsume{Queue: s.other, Tag: otherKey}, false) })
}

func (r *run) cancel() {
	tag := pick(r, &r.consumer, &r.consumer, &r.otherConsumer)
	m := wire.BasicCancel{Tag: *tag, NoWait: r.oneIn(4)}
	*tag = ""
	r.exclusive = r.exclusive && r.consumer != ""
	r.both(fmt.Sprintf("cancel %+v", m), func(s *side) { s.request(&m, m.NoWait) })
}

func (r *run) get() {
	noAck, fromOther := r.oneIn(3), r.oneIn(4) || r.manyKeys
	// Beside a consumer a get would compete for the key, or be refused (rowExclusive).
	if r.sharesQos || !fromOther && (r.consumer != "" || r.heldByOthers("")) {
		return
	}
	r.autoAck[""] = noAck
	r.both(fmt.Sprintf("get, no-ack %t, from the other queue %t", noAck, fromOther), func(s *side) {
		s.request(&wire.BasicGet{Queue: map[bool]string{false: s.queue, true: s.other}[fromOther], NoAck: noAck}, false)
	})
}

func (r *run) qos() {
	m := wire.BasicQos{PrefetchCount: uint16(r.random.IntN(5)), Global: r.sharesQos && !r.oneIn(4)}
	if !r.manyKeys {
		r.both(fmt.Sprintf("qos %+v", m), func(s *side) { s.request(&m, false) })
	}
}

func (r *run) recover() {
	clear(r.unacked)
	r.both("recover", func(s *side) { s.request(&wire.BasicRecover{Requeue: true}, false) })
}

func (r *run) selectMode() {
	if r.oneIn(2) {
		r.transactional = true
		r.both("tx.select", func(s *side) { s.request(wire.TxSelectID, false) })
		return
	}
	m := wire.ConfirmSelect{NoWait: r.oneIn(3)}
	r.both(fmt.Sprintf("confirm.select %+v", m), func(s *side) {
		s.request(&m, m.NoWait)
		s.confirming = true
	})
}

func (r *run) endTransaction() {
	if !r.transactional {
		return
	}
	method := pick(r, wire.TxCommitID, wire.TxCommitID, wire.TxRollbackID)
	if method == wire.TxRollbackID {
		maps.Copy(r.unacked, r.answered)
	}
	clear(r.answered)
	r.uncommitted = false
	r.both(fmt.Sprint("end the transaction, commit ", method == wire.TxCommitID), func(s *side) { s.request(method, false) })
}

func (r *run) inspect() {
	passive, noWait := r.oneIn(2) || !r.exists, r.oneIn(4)
	r.both(fmt.Sprintf("declare again, passive %t, no-wait %t, then by the empty name", passive, noWait), func(s *side) {
		m := s.declaration()
		m.Passive, m.NoWait = passive, noWait
		s.request(m, noWait)
		s.request(&wire.QueueBind{Exchange: s.exchange, RoutingKey: "unused"}, false)
	})
}

func (r *run) bind() {
	if r.uncommitted {
		return
	}
	unbind := r.oneIn(3)
	r.both(fmt.Sprint("bind, or unbind: ", unbind), func(s *side) {
		if unbind {
			s.request(&wire.QueueUnbind{Queue: s.queue, Exchange: s.exchange, RoutingKey: r.bindingKey()}, false)
		} else {
			s.request(&wire.QueueBind{Queue: s.queue, Exchange: s.exchange, RoutingKey: r.bindingKey()}, false)
		}
	})
}

func (r *run) purge() {
	// On a stream, what is unacked at a purge may not come back (rowStreamPurge).
	if noWait := r.oneIn(4); r.backend != "stream" || !r.heldByOthers("nobody") {
		r.both(fmt.Sprint("purge, no-wait ", noWait), func(s *side) { s.request(&wire.QueuePurge{Queue: s.queue, NoWait: noWait}, noWait) })
	}
}

func (r *run) remove() {
	if r.uncommitted {
		return
	}
	m := wire.QueueDelete{IfUnused: r.oneIn(2), IfEmpty: r.oneIn(2)}
	deleted := r.both(fmt.Sprintf("delete %+v", m), func(s *side) {
		m.Queue = s.queue
		s.request(&m, false)
	})
	r.exists = r.exists && !deleted
}

func (r *run) close() {
	r.newChannel()
	r.both("close the channel", func(s *side) {
		s.closeChannel()
		s.reopen()
		s.reset()
	})
}

// mistakes are calls that the broker refuses, at least while the queue exists.
var mistakes = map[string]func(*side){
	"unknown tag":           func(s *side) { s.settle(wire.Settle{Method: wire.BasicAckID, Tag: 9999}) },
	"unknown tag, multiple": func(s *side) { s.settle(wire.Settle{Method: wire.BasicNackID, Tag: 9999, Multiple: true}) },
	"tag 0 alone":           func(s *side) { s.settle(wire.Settle{Method: wire.BasicRejectID}) },
	"another's user_id":     func(s *side) { s.send(keyed("", s.queue, "bad", 0, with(wire.UserID, "nobody"))) },
	"bad expiration":        func(s *side) { s.send(keyed("", s.queue, "bad", 0, with(wire.Expiration, "soon"))) },
	"missing exchange":      func(s *side) { s.send(keyed("missing", s.queue, "bad", 0)) },
	"bind to no exchange":   func(s *side) { s.request(&wire.QueueBind{Queue: s.queue, Exchange: "missing"}, false) },
	"other arguments": func(s *side) {
		s.request(&wire.QueueDeclare{Queue: s.queue, Durable: true, Arguments: table("x-max-length", -1)}, false)
	},
	"bad priority": func(s *side) {
		s.request(&wire.BasicConsume{Queue: s.queue, Tag: "bad", Arguments: table("x-priority", "high")}, false)
	},
	"recover in place": func(s *side) { s.request(&wire.BasicRecover{}, false) },
	"prefetch size":    func(s *side) { s.request(&wire.BasicQos{PrefetchSize: 1}, false) },
	"both modes": func(s *side) {
		s.request(wire.TxSelectID, false)
		s.request(&wire.ConfirmSelect{}, false)
	},
}

func (r *run) mistake() {
	name := pick(r, slices.Sorted(maps.Keys(mistakes))...)
	if tag := r.consumer + r.otherConsumer; r.oneIn(3) && (tag == r.consumer) != (tag == r.otherConsumer) {
		r.both("mistake: a tag in use", func(s *side) { s.request(&wire.BasicConsume{Queue: s.queue, Tag: tag}, false) })
		return
	}
	r.both("mistake: "+name, mistakes[name])
}

// drain shows that both queues ended with the same messages.
func (r *run) drain() {
	r.close()
	r.both("drain", func(s *side) { s.request(&wire.BasicConsume{Queue: s.queue, Tag: "drain"}, false) })
	r.both("delete", func(s *side) { s.request(&wire.QueueDelete{Queue: s.queue}, false) })
}
