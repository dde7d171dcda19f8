package session

import (
	"net"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/sockopt"
)

// pauses counts the pauses over reads that each bring the given methods.
func pauses(g *gatherer, reads, size int, underWay ...int) (count int) {
	for range reads {
		for _, depth := range underWay {
			g.note(depth)
		}
		if g.shouldPause(size) {
			count++
		}
	}
	return count
}

func TestOnlyStreamingAppsAreGathered(t *testing.T) {
	const reads = 2560
	for name, c := range map[string]struct {
		size        int
		underWay    []int
		least, most int
	}{
		"lone publishes":                      {100, []int{1}, 0, 0},
		"a small prefetch":                    {100, []int{50, 49, 48, 47, 46}, 0, 0},
		"an ack, then a publish that waits":   {100, []int{500, 1}, 0, 0},
		"one ack at a time, with many held":   {100, []int{500}, 0, reads / gatherAfter},
		"large messages":                      {ampleRead, []int{500, 500, 500, 500}, 0, 0},
		"small messages into a deep pipeline": {400, []int{500, 500, 500, 500}, reads - gatherAfter, reads},
	} {
		if got := pauses(new(gatherer), reads, c.size, c.underWay...); got < c.least || got > c.most {
			t.Errorf("%s: %d pauses in %d reads", name, got, reads)
		}
	}
}

func TestGatheringEndsWithTheStream(t *testing.T) {
	var g gatherer
	pauses(&g, gatherAfter, 100, 500)
	if pauses(&g, 10, 100, make([]int, fullBatch)...) != 10 {
		t.Error("full batches ended the pauses")
	}
	if got := pauses(&g, 10, 100, 1); got != 0 {
		t.Errorf("%d pauses among lone messages", got)
	}
}

func TestOneByteIsReadAfterGathering(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	app, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer app.Close()
	socket, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	p := newPeer(Socket{Conn: socket, Reader: wire.NewReader(socket)})
	p.socket.Heartbeat = 10 * time.Second
	for range 20 {
		sockopt.Gather(p.socket.Conn, ampleRead, gatherPause)
		go func() { _, _ = app.Write([]byte{0}) }()
		if err := p.fill(); err != nil {
			t.Fatal(err)
		}
	}
}
