package membership

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/memberlist"
)

// An id is a start time, a random number and the member's name. Each start is a new node to memberlist, so a
// member that comes back never conflicts with what its peers remember of its old address or versions.
const idPrefixBytes = 16 + 8 + 1

func newID(name string) string {
	return fmt.Sprintf("%016x%08x/%s", time.Now().UnixNano(), rand.Uint32(), name)
}

func nameOf(id string) string { return id[min(idPrefixBytes, len(id)):] }

// peer is another living member. All but node is guarded by Pool.mu.
type peer struct {
	node    *memberlist.Node
	state   []byte
	version uint64
	// These say whose state has to be sent.
	lacksOurs, weLackIts bool
	sending              bool
	leaving              bool
}

// peersByName picks, for each name but our own, the peer that started last. The caller holds p.mu.
func (p *Pool) peersByName() map[string]*peer {
	byName := make(map[string]*peer, len(p.peers))
	for id, peer := range p.peers {
		name := nameOf(id)
		if rival := byName[name]; name != p.config.Name && (rival == nil || id > rival.node.Name) {
			byName[name] = peer
		}
	}
	return byName
}

// hooks receives memberlist's callbacks. Some come with its lock held, so none blocks or calls back into it.
type hooks struct{ *Pool }

func (h hooks) NotifyJoin(node *memberlist.Node) {
	if node.Name == h.id {
		return
	}
	h.config.Logger.Info("member joined", "member", nameOf(node.Name), "address", node.Address())
	own := *node
	own.Addr = slices.Clone(node.Addr)
	h.mu.Lock()
	defer h.mu.Unlock()
	// A member ignores messages from a node that it does not know yet. So both members
	// send and ask, and the message of the one that learns of the other last gets through.
	h.peers[node.Name] = &peer{node: &own, lacksOurs: true, weLackIts: true}
	delete(h.lost, node.Address())
	h.sendsDue.Raise()
	h.changed.Raise()
}

func (h hooks) NotifyLeave(node *memberlist.Node) {
	// A probe that our own shutdown cut short makes memberlist declare the peer dead seconds later.
	if node.Name == h.id || h.ctx.Err() != nil {
		return
	}
	h.config.Logger.Info("member gone", "member", nameOf(node.Name), "address", node.Address())
	h.mu.Lock()
	defer h.mu.Unlock()
	if peer := h.peers[node.Name]; peer != nil && !peer.leaving {
		h.rememberLost(node.Address(), time.Now())
	}
	delete(h.peers, node.Name)
	h.changed.Raise()
}

func (h hooks) NotifyMsg(data []byte) {
	m, ok := decodeMessage(data)
	if !ok {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	peer := h.peers[m.from]
	if peer == nil {
		return
	}
	switch m.kind {
	case kindState, kindExchange, kindWant:
		h.receiveState(peer, m)
	case kindQuestion:
		h.receiveQuestion(question{from: peer.node, number: m.number})
	case kindReport:
		h.receiveReport(m)
	case kindGoodbye:
		peer.leaving = true
	}
}

func (hooks) NotifyUpdate(*memberlist.Node)   {}
func (hooks) NodeMeta(int) []byte             { return nil }
func (hooks) GetBroadcasts(int, int) [][]byte { return nil }
