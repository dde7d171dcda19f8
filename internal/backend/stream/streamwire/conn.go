package streamwire

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	readBufferSize = 32 << 10
	// maxControlFrame limits every frame but a chunk.
	maxControlFrame = 1 << 20
	// writePiece is the most that one write takes, and that an idle buffer keeps.
	writePiece = 1 << 20
	// farewellTimeout bounds the wait for the broker to agree to a close.
	farewellTimeout = 250 * time.Millisecond
)

var (
	errClosed = errors.New("the stream connection was closed")
	// ErrSilent ends a connection that the broker may have dropped.
	ErrSilent = errors.New("the broker did not answer within two heartbeats")
)

// Conn is one connection. It never reconnects, and any doubt about one of its
// publishers or subscriptions ends it, so that the broker forgets them all.
// A stream that fails ends only its own.
type Conn struct {
	// Node is the host:port under which the cluster knows this connection's node.
	Node string

	socket  net.Conn
	opened  time.Time
	lease   time.Duration
	expires atomic.Int64
	wake    wait.Signal
	done    chan struct{}
	tuned   chan uint32
	running sync.WaitGroup
	// frameMax is the largest frame that the broker takes; 0 is no limit. It does
	// not apply to the chunks that the broker sends.
	frameMax uint32

	mu            sync.Mutex
	err           error
	out           fields
	correlation   uint32
	calls         map[uint32]call
	publishers    ids[Publisher]
	subscriptions ids[Subscription]
}

type call struct {
	sent  time.Duration
	reply chan []byte
}

// Login is what a connection opens with.
type Login struct {
	User, Password, VHost string
	// Name is what operators see on the broker.
	Name string
	// Heartbeat is rounded up to whole seconds.
	Heartbeat time.Duration
}

// Open takes over the socket and logs in.
func Open(ctx context.Context, socket net.Conn, login Login) (*Conn, error) {
	heartbeat := max(time.Second, (login.Heartbeat + time.Second - 1).Truncate(time.Second))
	c := &Conn{
		// The broker waits two heartbeats at least; the rest allows for clock drift.
		socket: socket, opened: time.Now(), lease: 2*heartbeat - heartbeat/16, calls: map[uint32]call{},
		wake: wait.NewSignal(), done: make(chan struct{}), tuned: make(chan uint32, 1),
	}
	c.running.Go(func() { c.Abort(c.read()) })
	c.running.Go(func() { c.Abort(c.write()) })
	if err := c.handshake(ctx, login, heartbeat); err != nil {
		c.Abort(err)
		c.running.Wait()
		return nil, err
	}
	c.expires.Store(int64(c.age() + c.lease))
	c.running.Go(func() { c.keepAlive(heartbeat / 4) })
	return c, nil
}

func (c *Conn) handshake(ctx context.Context, login Login, heartbeat time.Duration) error {
	properties := map[string]string{"product": "shardproxy", "connection_name": login.Name}
	if _, err := c.request(ctx, keyPeerProperties, fields{}.table(properties)); err != nil {
		return err
	}
	if _, err := c.request(ctx, keySASLHandshake, nil); err != nil {
		return err
	}
	secret := "\x00" + login.User + "\x00" + login.Password
	if _, err := c.request(ctx, keySASLAuthenticate, append(fields{}.text("PLAIN").u32(uint32(len(secret))), secret...)); err != nil {
		return err
	}
	frameMax, err := await(ctx, c, c.tuned)
	if err != nil {
		return err
	}
	// A client can only lower the broker's limit.
	c.frameMax = frameMax
	c.send(keyTune|response, fields{}.u32(frameMax).u32(uint32(heartbeat/time.Second)))
	reply, err := c.request(ctx, keyOpen, fields{}.text(login.VHost))
	if err != nil {
		return err
	}
	reply.each(func() {
		key := reply.text()
		properties[key] = reply.text()
	})
	c.Node = net.JoinHostPort(properties["advertised_host"], properties["advertised_port"])
	return reply.err
}

func (c *Conn) age() time.Duration { return time.Since(c.opened) }

// Fresh reports whether the broker must still hold the connection. It rests on
// when we sent the last request that was answered, so neither old frames in a
// buffer nor a frozen process can fool it. Once false, it stays so.
func (c *Conn) Fresh() bool { return int64(c.age()) < c.expires.Load() }

func (c *Conn) renew(since time.Duration) {
	if expires := c.expires.Load(); int64(c.age()) < expires {
		c.expires.CompareAndSwap(expires, max(expires, int64(since+c.lease)))
	}
}

// keepAlive uses requests as heartbeats, since their answers prove more.
func (c *Conn) keepAlive(interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for c.Fresh() {
		select {
		case <-ticker.C:
			c.start(keyMetadata, noStreams)
		case <-c.done:
			return
		}
	}
	c.Abort(ErrSilent)
}

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err says why the connection ended, or is nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Abort ends the connection without waiting.
func (c *Conn) Abort(reason error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err, c.out = reason, nil
	c.expires.Store(0)
	close(c.done)
	socket := c.socket
	if secure, ok := socket.(*tls.Conn); ok {
		// Closing the TLS layer writes, which can block.
		socket = secure.NetConn()
	}
	_ = socket.Close()
}

// Close ends the connection politely and waits for its goroutines.
func (c *Conn) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), farewellTimeout)
	defer cancel()
	_, _ = c.request(ctx, keyClose, fields{}.u16(uint16(codeOK)).text("OK"))
	c.Abort(errClosed)
	c.running.Wait()
}

// enqueue adds to what the next write takes. It never blocks; callers bound
// what they have under way.
func (c *Conn) enqueue(add func(out fields) fields) {
	c.mu.Lock()
	if c.err == nil {
		c.out = add(c.out)
	}
	c.mu.Unlock()
	c.wake.Raise()
}

func (c *Conn) send(key uint16, content fields) {
	c.enqueue(func(out fields) fields { return append(out.frameHeader(key, 1, len(content)), content...) })
}

func (c *Conn) start(key uint16, content fields) <-chan []byte {
	reply := make(chan []byte, 1)
	c.enqueue(func(out fields) fields {
		c.correlation++
		c.calls[c.correlation] = call{c.age(), reply}
		return append(out.frameHeader(key, 1, 4+len(content)).u32(c.correlation), content...)
	})
	return reply
}

func await[T any](ctx context.Context, c *Conn, reply <-chan T) (value T, err error) {
	select {
	case value = <-reply:
		return value, nil
	case <-ctx.Done():
		return value, context.Cause(ctx)
	case <-c.done:
	}
	// The broker says why it refuses a login, and then hangs up.
	select {
	case value = <-reply:
		return value, nil
	default:
		return value, c.Err()
	}
}

// request returns what follows the response code.
func (c *Conn) request(ctx context.Context, key uint16, content fields) (*parser, error) {
	data, err := await(ctx, c, c.start(key, content))
	if err != nil {
		return nil, err
	}
	reply := &parser{data: data}
	return reply, Code(reply.number(2)).err()
}

func (c *Conn) write() error {
	var batch fields
	for {
		select {
		case <-c.wake:
		case <-c.done:
			return nil
		}
		c.mu.Lock()
		batch, c.out = c.out, batch[:0]
		c.mu.Unlock()
		for sent := 0; sent < len(batch); sent += writePiece {
			if sent > 0 {
				// Requests wait behind a huge message, so progress has to do.
				c.renew(c.age())
			}
			if _, err := c.socket.Write(batch[sent:min(len(batch), sent+writePiece)]); err != nil {
				return err
			}
		}
		if cap(batch) > writePiece {
			batch = nil
		}
	}
}

func (c *Conn) read() error {
	in := bufio.NewReaderSize(c.socket, readBufferSize)
	var buffer []byte
	for {
		header, err := in.Peek(frameHeaderSize)
		if err != nil {
			return fmt.Errorf("the stream connection was lost: %w", err)
		}
		p := parser{data: header}
		size, key := int(p.number(4))-4, uint16(p.number(2))
		_, _ = in.Discard(len(header))
		switch {
		case key == keyDeliver:
			err = c.readChunk(in, size)
		case size < 0 || size > maxControlFrame:
			err = errors.New("the peer does not speak the stream protocol")
		default:
			buffer = append(buffer[:0], make([]byte, size)...)
			_, err = io.ReadFull(in, buffer)
			if err == nil {
				err = c.handle(key, parser{data: buffer})
			}
		}
		if err != nil {
			return err
		}
	}
}

func (c *Conn) handle(key uint16, p parser) error {
	switch key {
	case keyPublishConfirm:
		c.confirmed(&p)
	case keyPublishError:
		c.refused(&p)
	case keyMetadataUpdate:
		p.take(2)
		c.streamEnded(p.text())
	case keyClose:
		p.take(4 + 2)
		return fmt.Errorf("the broker closed the stream connection: %q", p.text())
	case keyConsumerUpdate:
		c.consumerUpdate(&p)
	case keyTune:
		select {
		case c.tuned <- uint32(p.number(4)):
		default:
		}
	case keyCredit | response:
		// It refuses credit for a subscription that has just ended.
	default:
		if key&response != 0 {
			c.answered(&p)
		}
	}
	return p.err
}

var errStreamEnded = errors.New("it was deleted or lost its leader")

// streamEnded follows the broker, which has dropped the stream's publishers and subscriptions.
func (c *Conn) streamEnded(stream string) {
	c.mu.Lock()
	publishers, subscriptions := c.publishers.held, c.subscriptions.held
	c.mu.Unlock()
	for id := range publishers {
		if p := publishers[id]; p != nil && p.stream == stream {
			p.end(errStreamEnded)
		}
		if s := subscriptions[id]; s != nil && s.stream == stream && s.ended != nil {
			s.ended(errStreamEnded)
		}
	}
}

func (c *Conn) answered(p *parser) {
	correlation := uint32(p.number(4))
	c.mu.Lock()
	call, known := c.calls[correlation]
	delete(c.calls, correlation)
	c.mu.Unlock()
	if known {
		c.renew(call.sent)
		call.reply <- append([]byte(nil), p.data...)
	}
}
