package streamwire

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"time"
)

// MaxChunk limits the chunks that a subscriber can be handed.
const MaxChunk = 1 << 30

// From is a place at which a subscription starts. The broker starts with the
// whole chunk that holds it, or with the nearest one.
type From fields

// The ends of a stream. Last is its last chunk of messages.
var (
	First = From(fields{}.u16(1))
	Last  = From(fields{}.u16(2))
	Next  = From(fields{}.u16(3))
)

// FromOffset starts at an offset.
func FromOffset(offset uint64) From { return From(fields{}.u16(4).u64(offset)) }

// FromTime starts at the first chunk that was written at or after t.
func FromTime(t time.Time) From { return From(fields{}.u16(5).u64(uint64(max(0, t.UnixMilli())))) }

// Subscriber is called from the connection's goroutine and must not block.
type Subscriber interface {
	// Offer announces a chunk, which uses one credit. Receive follows when it
	// returns true, unless the connection ends; otherwise the data is skipped.
	Offer(header ChunkHeader) bool
	Receive(chunk Chunk)
}

// Subscription reads one stream.
type Subscription struct {
	conn       *Conn
	id         uint8
	subscriber Subscriber
	stream     string
	raw        bool
	turn       func(active bool)
	ended      func(error)
	// unanswered lists the turns that wait for Begin. The connection's lock guards it.
	unanswered []uint32
}

// Begin starts the deliveries to a single active consumer whose turn has come.
func (s *Subscription) Begin(from From) {
	s.conn.mu.Lock()
	turns := s.unanswered
	s.unanswered = nil
	s.conn.mu.Unlock()
	for _, turn := range turns {
		s.conn.answerTurn(turn, from)
	}
}

// answerTurn is needed even after the subscription has ended: the broker closes
// a connection that leaves a turn unanswered for a minute.
func (c *Conn) answerTurn(correlation uint32, from From) {
	c.send(keyConsumerUpdate|response, append(fields{}.u32(correlation).u16(uint16(codeOK)), from...))
}

// Request describes a subscription. It starts with one credit.
type Request struct {
	Stream     string
	From       From
	Properties map[string]string
	Subscriber Subscriber
	// Raw asks for every chunk as it is stored, with the numbers that clients have saved. Only Chunk.Unread is of use then.
	Raw bool
	// Turn is called like a Subscriber, and only for a single active consumer.
	Turn func(active bool)
	// Ended, if set, is called like a Subscriber when the stream fails. The subscription must still be cancelled.
	Ended func(error)
}

// Subscribe starts a subscription, whose calls may come before it returns.
func (c *Conn) Subscribe(ctx context.Context, r Request) (*Subscription, error) {
	s := &Subscription{conn: c, subscriber: r.Subscriber, stream: r.Stream, raw: r.Raw, turn: r.Turn, ended: r.Ended}
	var err error
	c.mu.Lock()
	s.id, err = c.subscriptions.add(s)
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if r.Raw {
		r.Properties = map[string]string{"chunk_selector": "all"}
	}
	// With more, the broker would pause whenever half of them were used.
	const credit = 1
	content := append(fields{}.u8(s.id).text(r.Stream), r.From...).u16(credit).table(r.Properties)
	if _, err := c.request(ctx, keySubscribe, content); err != nil {
		c.abortUnlessRefused(err)
		s.forget()
		return nil, err
	}
	return s, nil
}

// abortUnlessRefused ends the connection when a request may yet take effect.
func (c *Conn) abortUnlessRefused(err error) {
	if _, refused := errors.AsType[Code](err); !refused {
		c.Abort(err)
	}
}

// Credit lets the broker send that many more chunks.
func (s *Subscription) Credit(chunks int) {
	s.conn.send(keyCredit, fields{}.u8(s.id).u16(uint16(chunks)))
}

// Cancel ends the subscription, or failing that, the connection. It also fails when the stream has ended it before.
func (s *Subscription) Cancel(ctx context.Context) error {
	defer s.forget()
	_, err := s.conn.request(ctx, keyUnsubscribe, fields{}.u8(s.id))
	if err != nil {
		s.conn.abortUnlessRefused(err)
	}
	return err
}

func (s *Subscription) forget() {
	s.conn.mu.Lock()
	s.conn.subscriptions.held[s.id] = nil
	s.conn.mu.Unlock()
	s.Begin(Next)
}

func (c *Conn) subscription(id uint64) *Subscription {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.subscriptions.held[id]
}

func (c *Conn) consumerUpdate(p *parser) {
	correlation, id, active := uint32(p.number(4)), p.number(1), p.number(1) == 1
	c.mu.Lock()
	s := c.subscriptions.held[id]
	known := s != nil && s.turn != nil
	if known && active {
		s.unanswered = append(s.unanswered, correlation)
	}
	c.mu.Unlock()
	if known {
		s.turn(active)
	}
	if !known || !active {
		c.answerTurn(correlation, Next)
	}
}

func (c *Conn) readChunk(in *bufio.Reader, size int) error {
	const headerSize = 1 + 48
	raw, err := in.Peek(headerSize)
	if err != nil {
		return err
	}
	p := parser{data: raw}
	s := c.subscription(p.number(1))
	p.take(1 + 1 + 2) // version, type, entries
	header := ChunkHeader{Records: p.number(4), Written: time.UnixMilli(int64(p.number(8)))}
	p.take(8) // epoch
	header.First = p.number(8)
	checksum := uint32(p.number(4))
	header.Size = int(p.number(4))
	_, _ = in.Discard(headerSize)
	// A chunk for a subscription that has ended may be a raw one, with a filter before its data and a trailer behind.
	checked := s != nil && !s.raw
	if !checked && size >= headerSize {
		header.Size = size - headerSize
	}
	if header.Size != size-headerSize {
		return errMalformed
	}
	if s == nil || !s.subscriber.Offer(header) {
		_, err = in.Discard(header.Size)
		return err
	}
	if header.Size > MaxChunk {
		return fmt.Errorf("a chunk of %d bytes is over the limit of %d", header.Size, MaxChunk)
	}
	data := make([]byte, header.Size)
	if _, err := io.ReadFull(in, data); err != nil {
		return err
	}
	if checked && crc32.ChecksumIEEE(data) != checksum {
		return fmt.Errorf("the chunk at offset %d fails its checksum", header.First)
	}
	s.subscriber.Receive(NewChunk(header, data))
	return nil
}
