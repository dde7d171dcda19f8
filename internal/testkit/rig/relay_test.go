package rig_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func echoRelay(t *testing.T) *rig.Relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer socket.Close()
				_, _ = io.Copy(socket, socket)
			}()
		}
	}()
	return rig.NewRelay(t, listener.Addr().String())
}

func say(t *testing.T, relay *rig.Relay, text string) net.Conn {
	socket, err := net.Dial("tcp", relay.Addr())
	rig.Check(t, "dial", err)
	t.Cleanup(func() { _ = socket.Close() })
	_, _ = io.WriteString(socket, text)
	return socket
}

func hear(socket net.Conn, want string, limit time.Duration) error {
	_ = socket.SetReadDeadline(time.Now().Add(limit))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(socket, got); err != nil {
		return err
	}
	if string(got) != want {
		return errors.New("heard " + string(got))
	}
	return nil
}

func wantDropped(t *testing.T, socket net.Conn) {
	t.Helper()
	if err := hear(socket, "?", rig.Patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the connection is still open: %v", err)
	}
}

func TestSilenceDelaysBytesAndLosesNone(t *testing.T) {
	relay := echoRelay(t)
	relay.Slice(1)
	socket := say(t, relay, "before")
	rig.Check(t, "before", hear(socket, "before", rig.Patience))
	relay.Silence()
	_, _ = io.WriteString(socket, "during")
	if err := hear(socket, "d", 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the link is not silent: %v", err)
	}
	relay.Heal()
	rig.Check(t, "after", hear(socket, "during", rig.Patience))
}

func TestCutDropsOpenConnectionsAndRefuseNewOnesToo(t *testing.T) {
	relay := echoRelay(t)
	for _, fault := range []func(){relay.Cut, relay.Refuse} {
		socket := say(t, relay, "hello")
		rig.Check(t, "before", hear(socket, "hello", rig.Patience))
		fault()
		wantDropped(t, socket)
	}
	wantDropped(t, say(t, relay, "?"))
	relay.Heal()
	rig.Check(t, "after", hear(say(t, relay, "again"), "again", rig.Patience))
}
