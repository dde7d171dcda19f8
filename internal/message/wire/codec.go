package wire

import "encoding/binary"

// Method is a method with its arguments.
type Method interface {
	ID() MethodID
	// visit lists the arguments once, for both encoding and decoding.
	visit(*codec)
}

// AppendMethod encodes a method frame.
func AppendMethod(dst []byte, channel uint16, method Method) []byte {
	c := codec{encoding: true, out: beginMethod(dst, channel, method.ID())}
	method.visit(&c)
	return endFrame(c.out, len(dst))
}

// Decode fills method from the frame. Nothing in it aliases the frame.
func Decode(f Frame, method Method) error {
	if f.Method() != method.ID() {
		return ErrMalformed
	}
	c := codec{in: cursor{data: f.arguments()}}
	method.visit(&c)
	return c.in.finish()
}

type codec struct {
	encoding bool
	in       cursor
	out      []byte
}

func (c *codec) reserved(size int) {
	if c.encoding {
		c.out = append(c.out, make([]byte, size)...)
	} else {
		c.in.take(size)
	}
}

func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c *codec, value *T, size int) {
	if c.encoding {
		c.out = append(c.out, binary.BigEndian.AppendUint64(nil, uint64(*value))[8-size:]...)
	} else {
		*value = T(c.in.unsigned(size))
	}
}

func (c *codec) shortStrings(values ...*string) {
	for _, value := range values {
		if c.encoding {
			c.out = appendShortString(c.out, *value)
		} else {
			*value = string(c.in.shortString())
		}
	}
}

func (c *codec) longString(value *string) {
	if c.encoding {
		c.out = appendLongString(c.out, *value)
	} else {
		*value = string(c.in.longString())
	}
}

func (c *codec) table(value *Table) {
	text := string(*value)
	c.longString(&text)
	if !c.encoding {
		*value = Table(text)
		c.in.failed = c.in.failed || value.Validate() != nil
	}
}

func (c *codec) bits(values ...*bool) {
	var packed byte
	for i, value := range values {
		packed |= packBits(*value) << i
	}
	number(c, &packed, 1)
	for i, value := range values {
		if !c.encoding {
			*value = packed&(1<<i) != 0
		}
	}
}
