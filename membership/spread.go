package membership

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/hashicorp/memberlist"
	"golang.org/x/sync/errgroup"
)

const (
	// maxSends is the most states in flight. A peer has one at most, so a dead one holds up nobody.
	maxSends = 64
	// spreadPause lets quick changes go out as one.
	spreadPause = 20 * time.Millisecond
	// digestEntryBytes is the hash of an id and a version.
	digestEntryBytes = 8 + 8
)

// spread sends our state to the peers that lack it, and asks for those that we lack.
func (p *Pool) spread() {
	var sends errgroup.Group
	sends.SetLimit(maxSends)
	defer func() { _ = sends.Wait() }()
	for {
		select {
		case <-p.sendsDue:
		case <-p.ctx.Done():
			return
		}
		for _, peer := range p.takeDue() {
			sends.Go(func() error {
				p.update(peer)
				return nil
			})
		}
		p.pause(spreadPause, nil)
	}
}

func (p *Pool) takeDue() []*peer {
	p.mu.Lock()
	defer p.mu.Unlock()
	var due []*peer
	for _, peer := range p.peers {
		if (peer.lacksOurs || peer.weLackIts) && !peer.sending {
			peer.sending = true
			due = append(due, peer)
		}
	}
	return due
}

func (p *Pool) update(peer *peer) {
	p.mu.Lock()
	m := message{kind: kindState, number: p.version, body: p.state}
	if !peer.lacksOurs {
		m = message{kind: kindWant}
	} else if peer.weLackIts {
		m.kind = kindExchange
	}
	peer.lacksOurs, peer.weLackIts = false, false
	p.mu.Unlock()

	p.send(peer.node, m)

	p.mu.Lock()
	defer p.mu.Unlock()
	peer.sending = false
	if peer.lacksOurs || peer.weLackIts {
		p.sendsDue.Raise()
	}
}

// receiveState is called with p.mu held.
func (p *Pool) receiveState(peer *peer, m message) {
	if m.kind != kindState {
		peer.lacksOurs = true
		p.sendsDue.Raise()
	}
	if m.number > peer.version && len(m.body) <= MaxStateBytes {
		peer.version, peer.state = m.number, bytes.Clone(m.body)
		p.changed.Raise()
	}
}

// noteVersion asks for a state that is known to have changed. The caller holds p.mu.
func (p *Pool) noteVersion(peer *peer, version uint64) {
	if peer != nil && version > peer.version {
		peer.weLackIts = true
		p.sendsDue.Raise()
	}
}

// AckPayload puts our version in the answer to every probe.
func (h hooks) AckPayload() []byte {
	h.mu.Lock()
	defer h.mu.Unlock()
	return binary.BigEndian.AppendUint64(nil, h.version)
}

func (h hooks) NotifyPingComplete(node *memberlist.Node, _ time.Duration, payload []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(payload) >= 8 {
		h.noteVersion(h.peers[node.Name], binary.BigEndian.Uint64(payload))
	}
}

// LocalState lists every version that we hold. In a large pool this finds a loss long before a probe does.
func (h hooks) LocalState(bool) []byte {
	h.mu.Lock()
	defer h.mu.Unlock()
	digest := make([]byte, 0, digestEntryBytes*(len(h.peers)+1))
	add := func(id string, version uint64) {
		digest = binary.BigEndian.AppendUint64(digest, xxhash.Sum64String(id))
		digest = binary.BigEndian.AppendUint64(digest, version)
	}
	add(h.id, h.version)
	for id, peer := range h.peers {
		add(id, peer.version)
	}
	return digest
}

func (h hooks) MergeRemoteState(digest []byte, join bool) {
	if join {
		return // the states of new peers are already being asked for
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	byHash := make(map[uint64]*peer, len(h.peers))
	for id, peer := range h.peers {
		byHash[xxhash.Sum64String(id)] = peer
	}
	for ; len(digest) >= digestEntryBytes; digest = digest[digestEntryBytes:] {
		h.noteVersion(byHash[binary.BigEndian.Uint64(digest)], binary.BigEndian.Uint64(digest[8:]))
	}
}
