package wire

import "encoding/binary"

// MaxShortString is the longest name, routing key or reply text.
const MaxShortString = 255

// cursor reads fields in turn. Past the end it yields zeros and remembers.
type cursor struct {
	data   []byte
	failed bool
}

func (c *cursor) take(n int) []byte {
	if n < 0 || n > len(c.data) {
		c.data, c.failed = nil, true
		return nil
	}
	taken := c.data[:n:n]
	c.data = c.data[n:]
	return taken
}

func (c *cursor) unsigned(size int) uint64 {
	var value uint64
	for _, b := range c.take(size) {
		value = value<<8 | uint64(b)
	}
	return value
}

func (c *cursor) octet() byte         { return byte(c.unsigned(1)) }
func (c *cursor) shortString() []byte { return c.take(int(c.unsigned(1))) }
func (c *cursor) longString() []byte  { return c.take(int(c.unsigned(4))) }

// finish reports whether the fields used up the data exactly.
func (c *cursor) finish() error {
	if c.failed || len(c.data) > 0 {
		return ErrMalformed
	}
	return nil
}

func appendShortString[T string | []byte](dst []byte, text T) []byte {
	text = text[:min(len(text), MaxShortString)]
	return append(append(dst, byte(len(text))), text...)
}

func appendLongString[T string | []byte](dst []byte, text T) []byte {
	return append(binary.BigEndian.AppendUint32(dst, uint32(len(text))), text...)
}

func packBits(bits ...bool) byte {
	var packed byte
	for i, set := range bits {
		if set {
			packed |= 1 << i
		}
	}
	return packed
}
