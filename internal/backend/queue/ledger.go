package queue

import (
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"reflect"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// entryCost is what the budget is charged for remembering one publish.
const entryCost = 128

var fingerprintSeed = maphash.MakeSeed()

// fingerprint tells messages apart by what a basic.return repeats unchanged.
func fingerprint(exchange string, m *wire.Message) uint64 {
	return maphash.Comparable(fingerprintSeed, [2]string{exchange, m.RoutingKey}) ^ maphash.Bytes(fingerprintSeed, m.Body)
}

type unconfirmed struct {
	// to is nil once the message has its verdict.
	to          backend.Confirmer
	token       uint64
	exchange    string
	fingerprint uint64
	size        int
}

func newUnconfirmed(exchange string, m *wire.Message, to backend.Confirmer, token uint64) unconfirmed {
	return unconfirmed{to: to, token: token, exchange: exchange, fingerprint: fingerprint(exchange, m), size: m.Size()}
}

type verdict struct {
	to    backend.Confirmer
	token uint64
	err   error
}

// like is safe with a confirmer that is a function, which == would panic on.
func (v verdict) like(other verdict) bool {
	return reflect.TypeOf(v.to).Comparable() && v.to == other.to && errors.Is(v.err, other.err) && errors.Is(other.err, v.err)
}

// ledger matches a channel's confirms and returns to its publishes.
type ledger struct {
	// entries[i] has the sequence number trimmed+i+1.
	entries []unconfirmed
	trimmed uint64
	// returns holds, for each returned fingerprint, the last sequence number
	// that it can stand for. A return has no number, so all lookalikes in
	// flight fail: one wrong success would lose a message.
	returns  map[uint64]uint64
	verdicts []verdict
	freed    int
}

// add returns the bytes to charge.
func (l *ledger) add(entry unconfirmed) int {
	l.entries = append(l.entries, entry)
	return entry.size + entryCost
}

func (l *ledger) last() uint64 { return l.trimmed + uint64(len(l.entries)) }

func (l *ledger) noteReturn(m *wire.Message) {
	if l.returns == nil {
		l.returns = map[uint64]uint64{}
	}
	l.returns[fingerprint(m.Exchange, m)] = l.last()
}

func (l *ledger) confirm(settle wire.Settle) {
	first := max(settle.Tag, l.trimmed+1)
	if settle.Multiple {
		first = l.trimmed + 1
	}
	for number := first; number <= min(settle.Tag, l.last()); number++ {
		switch entry := &l.entries[number-l.trimmed-1]; {
		case settle.Method == wire.BasicNackID:
			l.decide(entry, backend.ErrNacked)
		case l.returns[entry.fingerprint] >= number:
			l.decide(entry, backend.ErrUnroutable)
		default:
			l.decide(entry, nil)
		}
	}
	l.trim()
}

// fail gives backend.ErrGone only to the messages whose own exchange is missing.
func (l *ledger) fail(reason error) {
	missing := errors.Is(rabbit.Typed(reason), rabbit.ErrNoExchange)
	gone := fmt.Errorf("%w: %w", backend.ErrGone, reason)
	for i := range l.entries {
		if entry := &l.entries[i]; missing && rabbit.IsAbout(reason, entry.exchange) {
			l.decide(entry, gone)
		} else {
			l.decide(entry, reason)
		}
	}
	l.trim()
}

func (l *ledger) decide(entry *unconfirmed, err error) {
	if entry.to != nil {
		l.verdicts = append(l.verdicts, verdict{entry.to, entry.token, err})
		l.freed += entry.size
		entry.to = nil
	}
}

func (l *ledger) trim() {
	for len(l.entries) > 0 && l.entries[0].to == nil {
		l.entries = l.entries[1:]
		l.trimmed++
		l.freed += entryCost
	}
	if len(l.returns) > 2*len(l.entries) {
		maps.DeleteFunc(l.returns, func(_, last uint64) bool { return last <= l.trimmed })
	}
}

// collect trades an old buffer for the verdicts and freed bytes since the last call.
func (l *ledger) collect(buffer []verdict) (verdicts []verdict, freed int) {
	verdicts, freed = l.verdicts, l.freed
	l.verdicts, l.freed = buffer[:0], 0
	return verdicts, freed
}
