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

// like reports whether two verdicts can be told in one call. It checks that
// the confirmer is comparable, since == panics on one that is a function.
func (v verdict) like(other verdict) bool {
	return reflect.TypeOf(v.to).Comparable() && v.to == other.to && errors.Is(v.err, other.err) && errors.Is(other.err, v.err)
}

// confirmTracker matches a channel's confirms and returns to its publishes.
type confirmTracker struct {
	// entries[i] has the sequence number trimmed+i+1.
	entries []unconfirmed
	trimmed uint64
	// returns holds, for each returned fingerprint, the last sequence number
	// that it can stand for. A basic.return has no number, so all identical messages
	// that are unconfirmed fail with it. Taking one for a success could lose it.
	returns  map[uint64]uint64
	verdicts []verdict
	freed    int
}

// add returns the bytes to charge.
func (t *confirmTracker) add(entry unconfirmed) int {
	t.entries = append(t.entries, entry)
	return entry.size + entryCost
}

func (t *confirmTracker) last() uint64 { return t.trimmed + uint64(len(t.entries)) }

func (t *confirmTracker) noteReturn(m *wire.Message) {
	if t.returns == nil {
		t.returns = map[uint64]uint64{}
	}
	t.returns[fingerprint(m.Exchange, m)] = t.last()
}

func (t *confirmTracker) confirm(settle wire.Settle) {
	first := max(settle.Tag, t.trimmed+1)
	if settle.Multiple {
		first = t.trimmed + 1
	}
	for number := first; number <= min(settle.Tag, t.last()); number++ {
		switch entry := &t.entries[number-t.trimmed-1]; {
		case settle.Method == wire.BasicNackID:
			t.decide(entry, backend.ErrNacked)
		case t.returns[entry.fingerprint] >= number:
			t.decide(entry, backend.ErrUnroutable)
		default:
			t.decide(entry, nil)
		}
	}
	t.trim()
}

// fail gives backend.ErrGone only to the messages whose own exchange is missing.
func (t *confirmTracker) fail(reason error) {
	missing := errors.Is(rabbit.Typed(reason), rabbit.ErrNoExchange)
	gone := fmt.Errorf("%w: %w", backend.ErrGone, reason)
	for i := range t.entries {
		if entry := &t.entries[i]; missing && rabbit.IsAbout(reason, entry.exchange) {
			t.decide(entry, gone)
		} else {
			t.decide(entry, reason)
		}
	}
	t.trim()
}

func (t *confirmTracker) decide(entry *unconfirmed, err error) {
	if entry.to != nil {
		t.verdicts = append(t.verdicts, verdict{entry.to, entry.token, err})
		t.freed += entry.size
		entry.to = nil
	}
}

func (t *confirmTracker) trim() {
	for len(t.entries) > 0 && t.entries[0].to == nil {
		t.entries = t.entries[1:]
		t.trimmed++
		t.freed += entryCost
	}
	if len(t.returns) > 2*len(t.entries) {
		maps.DeleteFunc(t.returns, func(_, last uint64) bool { return last <= t.trimmed })
	}
}

// collect trades an old buffer for the verdicts and freed bytes since the last call.
func (t *confirmTracker) collect(buffer []verdict) (verdicts []verdict, freed int) {
	verdicts, freed = t.verdicts, t.freed
	t.verdicts, t.freed = buffer[:0], 0
	return verdicts, freed
}
