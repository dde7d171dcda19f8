package rig

import (
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
)

// consumerUpdate is the stream command that tells a consumer that it is active.
const consumerUpdate = 0x1a

// Muffler relays the stream protocol, and can drop the consumer updates. The
// broker's own fault looks the same, but cannot be had on demand.
type Muffler struct {
	Address string
	// Muffling turns the dropping on, and Dropped counts it.
	Muffling atomic.Bool
	Dropped  atomic.Int32

	target string
}

// NewMuffler listens on loopback until the test ends.
func NewMuffler(t T, target string) *Muffler {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, "listen", err)
	t.Cleanup(func() { _ = listener.Close() })
	m := &Muffler{Address: listener.Addr().String(), target: target}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go m.serve(client)
		}
	}()
	return m
}

func (m *Muffler) serve(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", m.target)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	for header := make([]byte, 6); err == nil; {
		if _, err = io.ReadFull(server, header); err != nil {
			return
		}
		var to io.Writer = client
		if binary.BigEndian.Uint16(header[4:]) == consumerUpdate && m.Muffling.Load() {
			m.Dropped.Add(1)
			to = io.Discard
		}
		_, _ = to.Write(header)
		_, err = io.CopyN(to, server, int64(binary.BigEndian.Uint32(header))-2)
	}
}
