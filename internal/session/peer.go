package session

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	// Buffers past this size are not kept for reuse.
	maxPooledBuffer = 1 << 20
	// CloseTimeout is how long a peer has to answer a close.
	CloseTimeout = 3 * time.Second
)

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Socket is one end of a connection, as the handshake leaves it.
type Socket struct {
	net.Conn
	Reader *wire.Reader
	// Heartbeat is 0 when the peer neither sends nor expects any.
	Heartbeat time.Duration
}

// peer is the app or the broker.
type peer struct {
	socket      Socket
	deadlineSet time.Time

	// The rest is under the connection's lock.
	pending *[]byte
	// writing is set while some goroutine flushes, or is about to.
	writing bool
	// wrote is set by each write, and cleared by each beat of the heart.
	wrote  bool
	broken bool
}

func newPeer(socket Socket) peer { return peer{socket: socket} }

// out returns the bytes that wait to be written, for appending to.
func (p *peer) out() *[]byte {
	if p.pending == nil {
		p.pending = writeBuffers.Get().(*[]byte)
	}
	return p.pending
}

func (p *peer) queued() int {
	if p.pending == nil {
		return 0
	}
	return len(*p.pending)
}

func (p *peer) write(frames []byte) {
	out := p.out()
	*out = append(*out, frames...)
}

func (p *peer) writeMethod(channel uint16, method wire.Method) {
	out := p.out()
	*out = wire.AppendMethod(*out, channel, method)
}

// fill reads a batch. It fails once the peer has missed two heartbeats.
func (p *peer) fill() error {
	if p.socket.Heartbeat > 0 {
		if now := time.Now(); now.Sub(p.deadlineSet) > p.socket.Heartbeat/2 {
			p.deadlineSet = now
			_ = p.socket.SetReadDeadline(now.Add(3 * p.socket.Heartbeat))
		}
	}
	return p.socket.Reader.Fill()
}

// Linger reads until the peer hangs up. Closing with unread input would reset
// the connection, and the peer might never see our last words.
func (s Socket) Linger() {
	if socket, ok := s.Conn.(interface{ CloseWrite() error }); ok {
		_ = socket.CloseWrite()
	}
	_, _ = io.Copy(io.Discard, s.Conn)
}
