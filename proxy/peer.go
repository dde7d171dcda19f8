package proxy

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
	// closeTimeout is how long a peer has to answer a close.
	closeTimeout = 3 * time.Second
)

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// peer is one end of a connection: the app or the broker.
type peer struct {
	socket net.Conn
	reader *wire.Reader
	// heartbeat is 0 when the peer neither sends nor expects any.
	heartbeat   time.Duration
	deadlineSet time.Time

	// The rest is under the connection's lock.
	pending *[]byte
	// writing is set while some goroutine flushes, or is about to.
	writing bool
	// wrote is set by each write, and cleared by each beat of the heart.
	wrote  bool
	broken bool
}

func newPeer(socket net.Conn) peer { return peer{socket: socket, reader: wire.NewReader(socket)} }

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
	if p.heartbeat > 0 {
		if now := time.Now(); now.Sub(p.deadlineSet) > p.heartbeat/2 {
			p.deadlineSet = now
			_ = p.socket.SetReadDeadline(now.Add(3 * p.heartbeat))
		}
	}
	return p.reader.Fill()
}

// linger reads until the peer hangs up. Closing with unread input would reset
// the connection, and the peer might never see our last words.
func (p *peer) linger() {
	if socket, ok := p.socket.(interface{ CloseWrite() error }); ok {
		_ = socket.CloseWrite()
	}
	_, _ = io.Copy(io.Discard, p.socket)
}

// send, nextMethod and expect are for the handshake.

func (p *peer) send(method wire.Method) error {
	_, err := p.socket.Write(wire.AppendMethod(nil, 0, method))
	return err
}

func (p *peer) nextMethod() (wire.Frame, error) {
	for {
		frame, err := p.reader.Read()
		if err != nil || frame.Type() != wire.FrameHeartbeat {
			return frame, err
		}
	}
}

func (p *peer) expect(method wire.Method) error {
	frame, err := p.nextMethod()
	switch {
	case err != nil:
		return err
	case frame.Method() == wire.ConnectionCloseID:
		_ = p.send(wire.ConnectionCloseOKID)
		return errRefused
	case frame.Channel() != 0 || wire.Decode(frame, method) != nil:
		return wire.Errorf(wire.CommandInvalid, "unexpected or malformed frame while the connection opens")
	}
	return nil
}
