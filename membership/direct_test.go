package membership

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"sync/atomic"
	"testing"
)

func TestDirectConnectionsAreForMembersOnly(t *testing.T) {
	const greeting = "a message body"
	var served atomic.Int32
	a := start(t, "a", func(c *Config) {
		c.Serve = func(conn net.Conn) {
			served.Add(1)
			_, _ = io.WriteString(conn, greeting)
		}
	})
	b := start(t, "b", func(c *Config) { c.Join = []string{a.Address()} })
	eventually(t, "b knows a", func() bool { return len(b.States()) == 2 })
	conn, err := b.Dial(t.Context(), "a")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if got, _ := io.ReadAll(conn); string(got) != greeting {
		t.Errorf("a member read %q", got)
	}

	otherPool, err := directTLS(bytes.Repeat([]byte{2}, KeyBytes))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := tls.Dial("tcp", a.Address(), otherPool); err == nil {
		t.Error("a member of another pool took this one for its own")
	}
	// This one trusts the pool, and still has the other's certificate.
	otherPool.RootCAs = a.direct.RootCAs
	stranger, err := tls.Dial("tcp", a.Address(), otherPool)
	if err != nil {
		t.Fatal(err)
	}
	defer stranger.Close()
	if got, _ := io.ReadAll(stranger); len(got) > 0 || served.Load() != 1 {
		t.Errorf("a member of another pool was served, and read %q", got)
	}
}
