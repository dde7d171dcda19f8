package streamwire

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/golang/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4"
)

// MaxInflated limits what one compressed sub-entry may grow to.
const MaxInflated = 64 << 20

var errEntry = errors.New("the sub-entry does not hold the records that it announces")

// ChunkHeader describes a run of records that the broker wrote together.
type ChunkHeader struct {
	First, Records uint64
	Written        time.Time
	Size           int
}

// End is the offset after the chunk's last record.
func (h ChunkHeader) End() uint64 { return h.First + h.Records }

// Chunk yields its records in order.
type Chunk struct {
	ChunkHeader
	// Offset is that of the record which Next returns. It is End after the last.
	Offset uint64

	entries parser
	// sub holds the left records of the sub-entry at hand, unless it is broken.
	sub      parser
	left     uint64
	inflated int
	broken   error
}

// NewChunk starts at the first record of data.
func NewChunk(header ChunkHeader, data []byte) Chunk {
	return Chunk{ChunkHeader: header, Offset: header.First, entries: parser{data: data}}
}

// Held is the memory that the chunk takes now.
func (c *Chunk) Held() int { return c.Size + c.inflated }

// Unread returns the entries that Next has not opened, as they are stored.
func (c *Chunk) Unread() []byte { return c.entries.data }

// WillInflate reports whether Next has to decompress a sub-entry.
func (c *Chunk) WillInflate() bool {
	return c.left == 0 && len(c.entries.data) > 0 && c.entries.data[0] >= subEntryFlag|1<<4
}

// Next returns the record at Offset. Each offset of a broken sub-entry has an
// error, and the first of them has the sub-entry's bytes as well.
func (c *Chunk) Next() ([]byte, error) {
	c.Offset++
	for c.left == 0 {
		if len(c.entries.data) == 0 || c.entries.data[0]&subEntryFlag == 0 {
			record := c.entries.take(c.entries.number(4))
			return record, c.entries.err
		}
		if raw := c.openSubEntry(); c.broken != nil && c.left > 0 {
			c.left--
			return raw, c.broken
		}
	}
	c.left--
	if c.broken != nil {
		return nil, c.broken
	}
	return c.sub.take(c.sub.number(4)), nil
}

func (c *Chunk) openSubEntry() (raw []byte) {
	compression := c.entries.number(1) >> 4 & 7
	c.left = c.entries.number(2)
	c.entries.take(4) // The inflated size is only the publisher's word.
	raw = c.entries.take(c.entries.number(4))
	c.sub, c.inflated, c.broken = parser{data: raw}, 0, nil
	if compression != 0 && c.left > 0 {
		c.sub.data, c.broken = inflate(compression, raw)
		c.inflated = cap(c.sub.data)
	}
	check := c.sub
	for range c.left {
		check.take(check.number(4))
	}
	if c.broken == nil && (check.err != nil || len(check.data) > 0) {
		c.broken = errEntry
	}
	return raw
}

func inflate(compression uint64, raw []byte) ([]byte, error) {
	var in io.Reader = bytes.NewReader(raw)
	var err error
	switch compression {
	case 1:
		in, err = gzip.NewReader(in)
	case 2:
		in = snappy.NewReader(in)
	case 3:
		in = lz4.NewReader(in)
	case 4:
		var decoder *zstd.Decoder
		decoder, err = zstd.NewReader(in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(MaxInflated))
		if err == nil {
			defer decoder.Close()
			in = decoder
		}
	default:
		err = fmt.Errorf("compression %d is unknown", compression)
	}
	var data []byte
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(in, MaxInflated+1))
	}
	if len(data) > MaxInflated {
		err = fmt.Errorf("it grows past the limit of %d bytes", MaxInflated)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot decompress the sub-entry: %w", err)
	}
	return data, nil
}
