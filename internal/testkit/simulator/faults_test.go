package simulator

import (
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// parts are the seams at which a fault can be planted.
type parts struct {
	assign      func(self string, view map[string]consumerpool.Claims) map[string][]consumerpool.Seat
	gates       func(*layout.Layout) []bool
	next        func(*layout.Old) layout.Step
	reader      func(*reader) backend.Reader
	receive     func(*reader, *consumerpool.Message)
	hasSwitched func(w *writer, from string) bool
}

var sound = parts{
	assign:      consumerpool.Assign,
	gates:       func(l *layout.Layout) []bool { return l.Gates("") },
	next:        (*layout.Old).Next,
	reader:      func(r *reader) backend.Reader { return r },
	receive:     func(r *reader, m *consumerpool.Message) { r.subscription.Receive(m, r.now()) },
	hasSwitched: func(w *writer, from string) bool { return !slices.Contains(w.unconfirmed, from) },
}

type alwaysFresh struct{ *reader }

func (alwaysFresh) Fresh() bool { return true }

// hastyCloser closes as a quorum queue's channel does, dropping the acks on their way.
type hastyCloser struct{ *reader }

func (r hastyCloser) Close(uint64) {
	r.closing = true
	r.end(nil)
}

// forgetful says that no app saw any of its messages.
type forgetful struct{ *reader }

func (r forgetful) Close(uint64) { r.reader.Close(0) }

// credulous takes itself to be at the end without looking.
type credulous struct{ *reader }

func (r credulous) FindEnd() { r.tell(r.subscription.ReachedEnd) }

func beforeReceiving(meddle func(*reader, *consumerpool.Message)) func(*parts) {
	return func(p *parts) {
		p.receive = func(r *reader, m *consumerpool.Message) {
			meddle(r, m)
			sound.receive(r, m)
		}
	}
}

func withClaims(meddle func(*consumerpool.Claim)) func(*parts) {
	return func(p *parts) {
		p.assign = func(self string, view map[string]consumerpool.Claims) map[string][]consumerpool.Seat {
			altered := map[string]consumerpool.Claims{}
			for member, claims := range view {
				altered[member] = consumerpool.Claims{}
				for unit, claim := range claims {
					meddle(&claim)
					altered[member][unit] = claim
				}
			}
			return consumerpool.Assign(self, altered)
		}
	}
}

var plantedFaults = []struct {
	name   string
	breaks promise
	plant  func(*parts)
}{
	{"ack on receipt", noLoss, beforeReceiving(func(r *reader, m *consumerpool.Message) { r.Ack([]uint64{m.ID}) })},
	{"ignore keys", oneHolder, beforeReceiving(func(_ *reader, m *consumerpool.Message) { m.Key = 0 })},
	{"dispatch after a thaw", nothingStale, func(p *parts) { p.reader = func(r *reader) backend.Reader { return alwaysFresh{r} } }},
	{"close without flushing acks", noRepeat, func(p *parts) { p.reader = func(r *reader) backend.Reader { return hastyCloser{r} } }},
	{"forget what apps saw", flagged, func(p *parts) { p.reader = func(r *reader) backend.Reader { return forgetful{r} } }},
	{"skip the end mark", inOrder, func(p *parts) { p.reader = func(r *reader) backend.Reader { return credulous{r} } }},
	{"open the gates at once", inOrder, func(p *parts) {
		p.gates = func(l *layout.Layout) []bool { return slices.Repeat([]bool{true}, l.Generation.Shards) }
	}},
	{"switch before the confirms", inOrder, func(p *parts) { p.hasSwitched = func(*writer, string) bool { return true } }},
	{"never open the first shard", coverage, func(p *parts) {
		p.gates = func(l *layout.Layout) []bool { return append([]bool{false}, l.Gates("")[1:]...) }
	}},
	{"wait for dead writers", changesFinish, func(p *parts) {
		p.next = func(o *layout.Old) layout.Step { return max(o.Next(), layout.StepRead) }
	}},
	{"ignore the number of consumers", balance, withClaims(func(c *consumerpool.Claim) { c.Consumers = min(c.Consumers, 1) })},
	{"restart readers when the pool changes", noPause, func(p *parts) {
		known := map[*reader]int{}
		beforeReceiving(func(r *reader, _ *consumerpool.Message) {
			if peers, seen := known[r]; seen && peers != len(r.sidecar.gossip.peers) {
				r.subscription.Shard().Restart()
			}
			known[r] = len(r.sidecar.gossip.peers)
		})(p)
	}},
}

func TestPlantedFaultsAreCaught(t *testing.T) {
	for _, fault := range plantedFaults {
		t.Run(fault.name, func(t *testing.T) {
			t.Parallel()
			faulty := sound
			fault.plant(&faulty)
			for seed := range uint64(defaultSeeds) {
				w := newWorld(seed, faulty)
				if chaos(w); w.violation != nil && w.violation.promise == fault.breaks {
					t.Logf("seed %d: %s", seed, w.violation.detail)
					return
				}
			}
			t.Errorf("no seed broke %q", fault.breaks)
		})
	}
}
