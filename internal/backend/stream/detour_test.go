package stream

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	defaultFrameMax = 1 << 20
	// The private broker has these limits.
	smallFrameMax   = 4096
	smallMessageMax = 1 << 20
)

// tap relays connections to target, and leaves what clients send to forward.
func tap(t testing.TB, target string, forward func(client, server net.Conn)) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				_ = client.Close()
				continue
			}
			running.Go(func() {
				defer client.Close()
				forward(client, server)
			})
			running.Go(func() {
				defer client.Close()
				defer server.Close()
				_, _ = io.Copy(client, server)
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return listener.Addr().String()
}

// heldTo fails the test on a larger frame, which brokers before 4.2.6 let pass.
func (f *fixture) heldTo(frameMax uint32) *fixture {
	return f.through(tap(f.t, f.streamAddress(), func(client, server net.Conn) {
		defer server.Close()
		for in := bufio.NewReader(client); ; {
			prefix, err := in.Peek(4)
			if err != nil {
				return
			}
			size := binary.BigEndian.Uint32(prefix)
			if size > frameMax {
				f.t.Errorf("a frame of %d bytes is over the limit of %d", size, frameMax)
			}
			if _, err := io.CopyN(server, in, 4+int64(size)); err != nil {
				return
			}
		}
	}))
}

func randomBody(size int) []byte {
	body := make([]byte, size)
	_, _ = rand.Read(body)
	return body
}

// large writes a numbered message with that body and those properties.
func (p *publisher) large(body []byte, properties wire.Properties) wire.Message {
	m := wire.Message{Exchange: "in", RoutingKey: strconv.FormatUint(p.sent, 10), Properties: properties.Append(nil), Body: body}
	p.write(0, m)
	return m
}

func TestLargeBodiesKeepTheirPlace(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	p, body := f.heldTo(defaultFrameMax).publisher().numbered(0, 3, 0), randomBody(16<<20)
	sent := []wire.Message{
		p.large(body, wire.Properties{wire.UserID: []byte("another"), wire.Headers: wire.Table{}.Append("plain", wire.Long(7))}),
		// The encoded properties of this one outgrow a 0-9-1 frame.
		p.large(body[:2<<20], wire.Properties{wire.Headers: wire.Table{}.Append("long", wire.String(strings.Repeat("x", 130_750)))}),
	}
	p.numbered(0, 3, 100).confirm()
	got := f.drainer(SourceOptions{}).toEnd()
	expect(t, "order", got, run(0, 8))
	official, plain := f.officialRead(f.official(), 0, 8), f.plainRead(8)
	for i, m := range sent {
		if !reflect.DeepEqual(got[3+i].Message, m) {
			t.Errorf("message %d changed", 3+i)
		}
		if !bytes.Equal(official[3+i].GetData(), m.Body) || !bytes.Equal(plain[3+i].Body, m.Body) {
			t.Errorf("other clients read another body for message %d", 3+i)
		}
	}
	if d := plain[3]; d.UserId != "another" || d.Headers["plain"] != int64(7) {
		t.Errorf("a plain consumer sees user %q and %v", d.UserId, d.Headers)
	}
}

func TestFiltersFindLargeMessages(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1, func(g *routing.Generation) { g.Stream.Filter = routing.ByRoutingKey() })
	p, body := f.publisher(), randomBody(defaultFrameMax)
	bare := p.large(body, wire.Properties{})
	p.large(body, wire.Properties{})
	own := p.large(body, wire.Properties{wire.Headers: wire.Table{}.Append(streammsg.FilterHeader, wire.String("other"))})
	p.write(0, wire.Message{RoutingKey: "\xff", Body: body})
	p.confirm()
	if got := f.drainer(SourceOptions{Position: "binary", Filter: []string{"\xff"}}).toEnd(); len(got) != 1 {
		t.Errorf("a filter value that is no text found %d messages", len(got))
	}
	got := f.drainer(SourceOptions{Filter: []string{"0", "2"}}).toEnd()
	expect(t, "filtered", got, []int{0, 2})
	if !reflect.DeepEqual(got[0].Message, bare) || !reflect.DeepEqual(got[1].Message, own) {
		t.Errorf("the properties are %q and %q", got[0].Properties, got[1].Properties)
	}
}

func TestACutDetourStoresTheRecordOnce(t *testing.T) {
	t.Parallel()
	isCommit := func(frame wire.Frame) bool { return frame.Method() == wire.TxCommitID }
	for name, c := range map[string]struct {
		at      func(wire.Frame) bool
		arrives bool
	}{
		"in the upload":      {at: func(frame wire.Frame) bool { return frame.Type() == wire.FrameBody }},
		"before the commit":  {at: isCommit},
		"before the confirm": {at: isCommit, arrives: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, 1)
			var cut atomic.Bool
			beside := f.publisher()
			address := tap(t, f.vhost.Broker.Address, func(client, server net.Conn) {
				_, err := io.CopyN(server, client, int64(len(wire.ProtocolHeader)))
				for in := wire.NewReader(client); err == nil; {
					var frame wire.Frame
					if frame, err = in.Read(); err != nil {
						break
					}
					if c.at(frame) && cut.CompareAndSwap(false, true) {
						// Another writer's chunks lie where the search begins.
						beside.numbered(0, 1, 1).confirm()
						beside.numbered(0, 1, 2*defaultFrameMax).confirm()
						if _ = client.Close(); c.arrives {
							_, _ = server.Write(frame)
							return
						}
						break
					}
					_, err = server.Write(frame)
				}
				_ = server.Close()
			})
			f.client = f.newClient()
			f.client.options.Dialer.Endpoints[0].Address = address
			f.client.options.Addresses = []string{f.streamAddress()}
			p := f.publisher().numbered(0, 3, 1).numbered(0, 1, defaultFrameMax).numbered(0, 2, 1)
			p.confirm()
			expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(0, 3), run(0, 2), run(3, 6))
		})
	}
}

func TestAStalledDetourFailsInOrderAndTheWriterGoesOn(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	relay := rig.NewRelay(t, f.vhost.Broker.Address)
	faulty := f.through(f.streamAddress())
	faulty.client.options.Dialer.Endpoints[0].Address = relay.Addr()
	relay.Silence()
	p := faulty.publisher(patience{refused: time.Second, stalled: time.Second})
	err := p.numbered(0, 1, defaultFrameMax).numbered(0, 1, 1).outcome()
	if !errors.Is(err, errNoConfirm) || !slices.IsSorted(p.outcomes) {
		t.Fatalf("got %v for %v", err, p.outcomes)
	}
	relay.Heal()
	// The short patience must not fail the next one on a busy machine.
	w := p.Writer.(*writer)
	w.mu.Lock()
	w.patience = defaultPatience
	w.mu.Unlock()
	p.numbered(0, 1, defaultFrameMax).confirm()
	expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(2, 3))
}

func testSmallFrames(t *testing.T, node *rig.Node) {
	t.Run("no frame is too large", func(t *testing.T) {
		for _, filter := range []routing.Key{nil, routing.ByRoutingKey()} {
			f := newFixtureIn(t, node.NewVHost(t), 1, func(g *routing.Generation) { g.Stream.Filter = filter })
			p := f.heldTo(smallFrameMax).publisher().numbered(0, 200, 100)
			for size := smallFrameMax - 150; size < smallFrameMax-60; size++ {
				p.numbered(0, 1, size)
			}
			p.numbered(0, 1, smallFrameMax).numbered(0, 200, 100).confirm()
			expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(0, int(p.sent)))
		}
	})
	t.Run("every property survives a detour", func(t *testing.T) {
		f := newFixtureIn(t, node.NewVHost(t), 1)
		p, body := f.publisher(), randomBody(smallFrameMax)
		var sent []wire.Message
		for _, properties := range awkwardProperties() {
			sent = append(sent, p.large(body, properties))
		}
		p.confirm()
		for i, d := range f.drainer(SourceOptions{}).got(len(sent)) {
			if !reflect.DeepEqual(d.Message, sent[i]) {
				t.Fatalf("got  %q, %q, %q\nwant %q\n%v", d.Exchange, d.RoutingKey, d.Properties, sent[i].Properties, d.Undecodable)
			}
		}
		f.plainRead(len(sent))
	})
	t.Run("a refused message fails alone", func(t *testing.T) {
		f := newFixtureIn(t, node.NewVHost(t), 1)
		err := f.publisher().numbered(0, 1, 1).numbered(0, 1, smallMessageMax+1).numbered(0, 1, smallMessageMax).outcome()
		if err == nil || !strings.Contains(err.Error(), "larger than configured max size") {
			t.Fatalf("got %v", err)
		}
		expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), []int{0, 2})
	})
	t.Run("a memory alarm holds up a detour", func(t *testing.T) {
		f := newFixtureIn(t, node.NewVHost(t), 1)
		node.MemoryAlarm(t, true)
		p := f.publisher().numbered(0, 1, smallMessageMax).numbered(0, 1, 1)
		p.Flush()
		rig.Eventually(t, "blocked", p.isBlocked)
		node.MemoryAlarm(t, false)
		p.confirm()
		rig.Eventually(t, "unblocked", func() bool { return !p.isBlocked() })
		expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(0, 2))
	})
}
