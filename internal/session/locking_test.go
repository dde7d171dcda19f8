package session

import (
	"bytes"
	"io"
	"net"
	"testing"
	"testing/synctest"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func TestClosingWaitsForAWriteUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		c := &connection{app: newPeer(Socket{Conn: ours})}
		c.progress.L = &c.mu
		c.mu.Lock()
		c.app.write(wire.Heartbeat)
		c.kick(&c.app)
		c.mu.Unlock()
		synctest.Wait()

		go func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.flushBeforeClose(&c.app)
			_ = ours.Close()
		}()
		synctest.Wait()
		if got, err := io.ReadAll(theirs); err != nil || !bytes.Equal(got, wire.Heartbeat) {
			t.Errorf("the peer read %q, %v", got, err)
		}
	})
}
