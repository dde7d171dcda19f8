package stream

import (
	"sync"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

const (
	// A reader asks ahead for at most this much, judging by the last chunk.
	readAheadBytes  = 512 << 10
	readAheadChunks = 128
)

// readAhead holds the chunks of one subscription until they are delivered.
//
// Credits count chunks, whose size nobody knows beforehand. A chunk that finds
// no room, even in an overdraft, is skipped, which breaks the read-ahead, and the reader subscribes again
// when there is room. That way the socket is always read. A broker that cannot write
// stops seeing heartbeats, and would drop every partition on the connection.
type readAhead struct {
	account      *budget.Account
	wake         func()
	link         *link
	subscription *streamwire.Subscription

	mu     sync.Mutex
	chunks []streamwire.Chunk
	// charged is what the account was charged; reserved is the part of it that
	// guarantees room for the first chunk.
	charged, reserved int
	records           uint64
	credits           int
	last              streamwire.ChunkHeader
	broken            bool
	// invited says that the credits were granted while the account had room.
	invited bool
}

func newReadAhead(account *budget.Account, wake func(), reserved int) *readAhead {
	a := &readAhead{account: account, wake: wake, credits: 1, reserved: reserved, invited: account.HasRoom()}
	a.charge(reserved)
	return a
}

func (a *readAhead) charge(size int) {
	a.charged += size
	a.account.Add(size)
}

func (a *readAhead) Offer(header streamwire.ChunkHeader) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.broken {
		return false
	}
	a.last = header
	if a.reserved == 0 && !a.account.HasRoom() && (!a.invited || !a.account.MayOverdraw()) {
		a.broken = true
		a.wake()
		return false
	}
	a.charge(header.Size - a.reserved)
	a.reserved = 0
	return true
}

func (a *readAhead) Receive(chunk streamwire.Chunk) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// With nothing charged, drop came between Offer and here.
	if a.broken && a.charged == 0 {
		return
	}
	a.credits--
	a.chunks = append(a.chunks, chunk)
	a.records += chunk.Records
	a.wake()
}

// take hands over the oldest chunk, with its charge.
func (a *readAhead) take() (chunk streamwire.Chunk, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.chunks) == 0 {
		return chunk, false
	}
	chunk, a.chunks[0] = a.chunks[0], streamwire.Chunk{}
	a.chunks = a.chunks[1:]
	a.charged -= chunk.Size
	a.records -= chunk.Records
	return chunk, true
}

// drop marks the read-ahead as broken, and frees what it holds.
func (a *readAhead) drop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.charge(-a.charged)
	a.broken, a.chunks, a.records, a.reserved = true, nil, 0, 0
}

// readAheadState is a readAhead at one moment.
type readAheadState struct {
	chunks, credits int
	last            streamwire.ChunkHeader
	broken          bool
}

func (a *readAhead) state() readAheadState {
	a.mu.Lock()
	defer a.mu.Unlock()
	return readAheadState{len(a.chunks), a.credits, a.last, a.broken}
}

// askAhead grants the credits that should bring the read-ahead to that many records.
// It returns false when the memory budget has no room for them. A reader that holds
// nothing gets one credit even then, to learn whether a chunk waits for it.
func (a *readAhead) askAhead(records uint64, empty bool) (hadRoom bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.broken || a.records >= records || a.last.Records == 0 {
		return true
	}
	want := min(readAheadChunks-len(a.chunks), int((records-a.records)/a.last.Records)+1, (readAheadBytes-a.charged)/max(1, a.last.Size))
	if len(a.chunks) == 0 {
		want = max(want, 1)
	}
	if want <= 0 || a.credits > want/2 {
		return true
	}
	hadRoom = a.account.HasRoom()
	if !hadRoom {
		if !empty || a.credits > 0 {
			return false
		}
		want = 1
	}
	a.subscription.Credit(want - a.credits)
	a.credits, a.invited = want, hadRoom
	return hadRoom
}
