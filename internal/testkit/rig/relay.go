package rig

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
)

const relayBufferBytes = 32 << 10

// Relay is a TCP link on loopback that fails on request.
type Relay struct {
	listener net.Listener
	target   string
	running  sync.WaitGroup
	accepted atomic.Int64

	mu      sync.Mutex
	changed *sync.Cond
	sockets map[net.Conn]struct{}
	silent  bool
	refuse  bool
	slice   int
}

// NewRelay forwards connections to target until the test ends.
func NewRelay(t T, target string) *Relay {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, "listen", err)
	return relayFrom(t, listener, target)
}

// NewRelayOnPort is NewRelay on a fixed port of a loopback host that is the
// test's own. It skips the test on a system that has no such host to give.
func NewRelayOnPort(t testing.TB, port int, target string) *Relay {
	t.Helper()
	host := fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(254), rand.IntN(256), 1+rand.IntN(254)) //nolint:gosec // It only avoids other tests.
	listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	if err != nil {
		t.Skipf("port %d of a further loopback address is needed: %v", port, err)
	}
	return relayFrom(t, listener, target)
}

// Beside starts another relay on a free port of the same host.
func (r *Relay) Beside(t T, target string) *Relay {
	t.Helper()
	listener, err := net.Listen("tcp", net.JoinHostPort(r.Host(), "0"))
	Check(t, "listen", err)
	return relayFrom(t, listener, target)
}

func relayFrom(t T, listener net.Listener, target string) *Relay {
	r := &Relay{listener: listener, target: target, sockets: map[net.Conn]struct{}{}, slice: relayBufferBytes}
	r.changed = sync.NewCond(&r.mu)
	r.running.Go(r.accept)
	t.Cleanup(func() {
		_ = listener.Close()
		r.Refuse()
		r.running.Wait()
	})
	return r
}

// Addr is the host:port to dial in place of the target.
func (r *Relay) Addr() string { return r.listener.Addr().String() }

// Host is Addr without the port.
func (r *Relay) Host() string { return r.listener.Addr().(*net.TCPAddr).IP.String() }

// Accepted counts the connections so far, refused ones too.
func (r *Relay) Accepted() int { return int(r.accepted.Load()) }

// Cut drops the open connections. New ones are still relayed.
func (r *Relay) Cut() { r.change(r.dropAll) }

// Refuse drops the open connections, and new ones until Heal.
func (r *Relay) Refuse() {
	r.change(func() {
		r.refuse = true
		r.dropAll()
	})
}

// Silence lets nothing through until Heal, not even a close. As on a real
// network, a connection that outlives the silence has lost no bytes.
func (r *Relay) Silence() { r.change(func() { r.silent = true }) }

// Heal ends Silence and Refuse.
func (r *Relay) Heal() { r.change(func() { r.silent, r.refuse = false, false }) }

// Slice forwards at most that many bytes in each write, in both directions.
func (r *Relay) Slice(bytes int) { r.change(func() { r.slice = bytes }) }

func (r *Relay) change(apply func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	apply()
	r.changed.Broadcast()
}

func (r *Relay) dropAll() {
	for socket := range r.sockets {
		_ = socket.Close()
	}
	clear(r.sockets)
}

func (r *Relay) accept() {
	for {
		client, err := r.listener.Accept()
		if err != nil {
			return
		}
		r.accepted.Add(1)
		r.running.Go(func() { r.serve(client) })
	}
}

func (r *Relay) serve(client net.Conn) {
	defer r.drop(client)
	if !r.admit(client) {
		return
	}
	if _, open := r.await(client); !open {
		return
	}
	server, err := net.Dial("tcp", r.target)
	if err != nil {
		return
	}
	defer r.drop(server)
	if !r.admit(server) {
		return
	}
	back := spawn(func() { r.pump(server, client) })
	r.pump(client, server)
	<-back
}

func (r *Relay) admit(socket net.Conn) (admitted bool) {
	r.change(func() {
		if admitted = !r.refuse; admitted {
			r.sockets[socket] = struct{}{}
		}
	})
	return admitted
}

func (r *Relay) drop(socket net.Conn) {
	_ = socket.Close()
	r.change(func() { delete(r.sockets, socket) })
}

// await waits out a silence, and returns the size of the next writes.
func (r *Relay) await(socket net.Conn) (slice int, open bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		if _, open = r.sockets[socket]; !open || !r.silent {
			return r.slice, open
		}
		r.changed.Wait()
	}
}

func (r *Relay) pump(from, to net.Conn) {
	defer r.drop(to)
	buffer := make([]byte, relayBufferBytes)
	for {
		n, readErr := from.Read(buffer)
		slice, open := r.await(to)
		if !open {
			return
		}
		for sent := 0; sent < n; sent += slice {
			if _, err := to.Write(buffer[sent:min(sent+slice, n)]); err != nil {
				return
			}
		}
		if readErr != nil {
			return
		}
	}
}
