package streamwire

import (
	"context"
	"encoding/binary"
	"fmt"
)

const (
	// MaxRecord is the largest message that the broker can be set to accept,
	// with room for its properties.
	MaxRecord = 513 << 20

	subEntryFlag = 0x80
	idSize       = 8
	// batchSize and batchRecords say when a batch is full.
	batchSize    = 64 << 10
	batchRecords = 4096
)

// Batch is the records of one publish frame. The broker drops a record whose
// publishing id it has seen from the same name, so a batch that was sent must
// not change. Its zero value is empty.
type Batch struct {
	// LastID is the highest publishing id in the batch.
	LastID uint64

	data     fields
	ids      []uint64
	filtered bool
}

// Record is one of a batch's records. Data is the batch's memory.
type Record struct {
	ID     uint64
	Filter string
	Data   []byte
}

// Reset empties the batch and keeps its memory.
func (b *Batch) Reset() { *b = Batch{data: b.data[:0], ids: b.ids[:0]} }

// Size is the memory that the batch's records take.
func (b *Batch) Size() int { return cap(b.data) }

// Takes reports whether a record of about that size belongs in this batch.
// Only records with no filter value can share a sub-entry.
func (b *Batch) Takes(size int, filter string) bool {
	return len(b.ids) == 0 || len(b.ids) < batchRecords && len(b.data)+size <= batchSize && b.filtered == (filter != "")
}

// Add appends the record that encode appends. Ids must grow.
func (b *Batch) Add(id uint64, filter string, encode func(dst []byte) []byte) {
	b.LastID, b.filtered = id, filter != ""
	b.ids = append(b.ids, id)
	if b.filtered {
		b.data = b.data.u64(id).text(filter)
	}
	start := len(b.data)
	b.data = encode(b.data.u32(0))
	binary.BigEndian.PutUint32(b.data[start:], uint32(len(b.data)-start-4))
}

// Records lists what was added.
func (b *Batch) Records() []Record {
	records, p := make([]Record, len(b.ids)), parser{data: b.data}
	for i, id := range b.ids {
		records[i].ID = id
		if b.filtered {
			p.take(idSize)
			records[i].Filter = p.text()
		}
		records[i].Data = p.take(p.number(4))
	}
	return records
}

// contentSize is the size of the batch's frame without the frame's header.
func (b *Batch) contentSize() int {
	const countSize, subEntrySize = 1 + 4, 1 + 2 + 4 + 4
	switch {
	case b.filtered:
		return countSize + len(b.data)
	case len(b.ids) == 1:
		return countSize + idSize + len(b.data)
	}
	return countSize + idSize + subEntrySize + len(b.data)
}

func (b *Batch) appendFrame(out fields, publisher uint8) fields {
	if b.filtered {
		out = out.frameHeader(keyPublish, 2, b.contentSize()).u8(publisher).u32(uint32(len(b.ids)))
		return append(out, b.data...)
	}
	out = out.frameHeader(keyPublish, 1, b.contentSize()).u8(publisher).u32(1).u64(b.LastID)
	if size := uint32(len(b.data)); len(b.ids) > 1 {
		out = out.u8(subEntryFlag).u16(uint16(len(b.ids))).u32(size).u32(size)
	}
	return append(out, b.data...)
}

// Publisher writes to one stream until that fails, or its connection ends.
type Publisher struct {
	stream    string
	ctx       context.Context
	end       context.CancelCauseFunc
	conn      *Conn
	id        uint8
	confirmed func(upTo uint64)
}

// DeclarePublisher starts a named publisher. The connection's goroutine calls
// confirmed with the highest id that is stored. PreconditionFailed means that
// the broker has a disk alarm.
func (c *Conn) DeclarePublisher(ctx context.Context, name, stream string, confirmed func(upTo uint64)) (*Publisher, error) {
	p := &Publisher{conn: c, stream: stream, confirmed: confirmed}
	p.ctx, p.end = context.WithCancelCause(context.Background())
	var err error
	c.mu.Lock()
	p.id, err = c.publishers.add(p)
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if _, err := c.request(ctx, keyDeclarePublisher, fields{}.u8(p.id).text(name).text(stream)); err != nil {
		c.abortUnlessRefused(err)
		p.forget()
		return nil, err
	}
	return p, nil
}

// Done is closed when the broker takes nothing more from the publisher. The connection has a Done of its own.
func (p *Publisher) Done() <-chan struct{} { return p.ctx.Done() }

// Err says why Done is closed, or is nil.
func (p *Publisher) Err() error { return context.Cause(p.ctx) }

// Delete ends the publisher, or failing that, the connection. It frees the name for the stream.
func (p *Publisher) Delete(ctx context.Context) {
	defer p.forget()
	if _, err := p.conn.request(ctx, keyDeletePublisher, fields{}.u8(p.id)); err != nil {
		p.conn.abortUnlessRefused(err)
	}
}

func (p *Publisher) forget() {
	p.end(errClosed)
	p.conn.mu.Lock()
	defer p.conn.mu.Unlock()
	p.conn.publishers.held[p.id] = nil
}

// Fits reports whether the broker takes a frame of the batch's size.
func (p *Publisher) Fits(b *Batch) bool {
	return p.conn.frameMax == 0 || frameHeaderSize+b.contentSize() <= int(p.conn.frameMax)
}

// Publish copies a batch that fits into the next write.
func (p *Publisher) Publish(b *Batch) {
	p.conn.enqueue(func(out fields) fields { return b.appendFrame(out, p.id) })
}

func (c *Conn) publisher(id uint64) *Publisher {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.publishers.held[id]
}

func (c *Conn) confirmed(p *parser) {
	publisher, highest := c.publisher(p.number(1)), uint64(0)
	p.each(func() { highest = max(highest, p.number(8)) })
	// After a refusal, a confirm no longer speaks for all that was sent before it.
	if publisher != nil && p.err == nil && publisher.ctx.Err() == nil {
		publisher.confirmed(highest)
	}
}

func (c *Conn) refused(p *parser) {
	publisher := c.publisher(p.number(1))
	p.take(4 + 8)
	if code := Code(p.number(2)); publisher != nil {
		publisher.end(fmt.Errorf("the broker refused a publish: %w", code))
	}
}
