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

// feed holds the chunks of one subscription until they are delivered.
//
// Credits count chunks, whose size nobody knows beforehand. A chunk that finds
// no room is skipped, which breaks the feed, and the reader starts another when
// there is room. So the socket is always read: a broker that cannot write stops
// seeing heartbeats, and would drop every partition on the connection.
type feed struct {
	account      *budget.Account
	wake         func()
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
}

func newFeed(account *budget.Account, wake func(), reserved int) *feed {
	f := &feed{account: account, wake: wake, credits: 1, reserved: reserved}
	f.charge(reserved)
	return f
}

func (f *feed) charge(size int) {
	f.charged += size
	f.account.Add(size)
}

func (f *feed) Offer(header streamwire.ChunkHeader) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.broken {
		return false
	}
	f.last = header
	if f.reserved == 0 && !f.account.HasRoom() {
		f.broken = true
		f.wake()
		return false
	}
	f.charge(header.Size - f.reserved)
	f.reserved = 0
	return true
}

func (f *feed) Receive(chunk streamwire.Chunk) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// With nothing charged, drop came between Offer and here.
	if f.broken && f.charged == 0 {
		return
	}
	f.credits--
	f.chunks = append(f.chunks, chunk)
	f.records += chunk.Records
	f.wake()
}

// take hands over the oldest chunk, with its charge.
func (f *feed) take() (chunk streamwire.Chunk, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.chunks) == 0 {
		return chunk, false
	}
	chunk, f.chunks[0] = f.chunks[0], streamwire.Chunk{}
	f.chunks = f.chunks[1:]
	f.charged -= chunk.Size
	f.records -= chunk.Records
	return chunk, true
}

// drop breaks the feed and frees what it holds.
func (f *feed) drop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.charge(-f.charged)
	f.broken, f.chunks, f.records, f.reserved = true, nil, 0, 0
}

// feedState is a feed at one moment.
type feedState struct {
	chunks, credits int
	last            streamwire.ChunkHeader
	broken          bool
}

func (f *feed) state() feedState {
	f.mu.Lock()
	defer f.mu.Unlock()
	return feedState{len(f.chunks), f.credits, f.last, f.broken}
}

// askAhead grants the credits that should bring the feed to that many records.
// It is false when it lacks the room. An empty reader gets one credit even then,
// to learn whether a chunk waits for it.
func (f *feed) askAhead(records uint64, empty bool) (hadRoom bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.broken || f.records >= records || f.last.Records == 0 {
		return true
	}
	want := min(readAheadChunks-len(f.chunks), int((records-f.records)/f.last.Records)+1, (readAheadBytes-f.charged)/max(1, f.last.Size))
	if len(f.chunks) == 0 {
		want = max(want, 1)
	}
	if want <= 0 || f.credits > want/2 {
		return true
	}
	if hadRoom = f.account.HasRoom(); !hadRoom {
		if !empty || f.credits > 0 {
			return false
		}
		want = 1
	}
	f.subscription.Credit(want - f.credits)
	f.credits = want
	return hadRoom
}
