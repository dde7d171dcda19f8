package wire

import (
	"bytes"
	"encoding/binary"
	"iter"
)

// MaxNesting limits how deep tables and arrays may lie inside each other.
const MaxNesting = 128

// Table is an encoded field table without its length prefix. Keeping it
// encoded preserves every type and the order of the fields.
type Table []byte

// Value is one encoded value of a table or an array.
type Value struct {
	// Type is the type letter, as RabbitMQ reads it.
	Type byte
	// Data has no length prefix.
	Data []byte
}

const (
	lengthPrefixed = -1
	unknownType    = -2
)

func valueSize(letter byte) int {
	switch letter {
	case 'V':
		return 0
	case 't', 'b', 'B':
		return 1
	case 's', 'u':
		return 2
	case 'I', 'i', 'f':
		return 4
	case 'D':
		return 5
	case 'l', 'L', 'd', 'T':
		return 8
	case 'S', 'x', 'F', 'A':
		return lengthPrefixed
	}
	return unknownType
}

func (c *cursor) value() Value {
	letter := c.octet()
	size := valueSize(letter)
	if size == lengthPrefixed {
		return Value{letter, c.longString()}
	}
	return Value{letter, c.take(size)}
}

// All yields the fields in order, up to the first malformed one.
func (t Table) All() iter.Seq2[[]byte, Value] {
	return func(yield func([]byte, Value) bool) {
		for c := (cursor{data: t}); len(c.data) > 0; {
			name, value := c.shortString(), c.value()
			if c.failed || !yield(name, value) {
				return
			}
		}
	}
}

// Elements yields the values of an array, up to the first malformed one.
func (v Value) Elements() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		for c := (cursor{data: v.Data}); v.Type == 'A' && len(c.data) > 0; {
			element := c.value()
			if c.failed || !yield(element) {
				return
			}
		}
	}
}

// Get returns the first field of this name.
func (t Table) Get(name string) (Value, bool) {
	for field, value := range t.All() {
		if string(field) == name {
			return value, true
		}
	}
	return Value{}, false
}

// Text returns the string field of this name, or "".
func (t Table) Text(name string) string {
	if value, _ := t.Get(name); value.Type == 'S' {
		return string(value.Data)
	}
	return ""
}

// Integer returns the integer field of this name.
func (t Table) Integer(name string) (int64, bool) {
	value, _ := t.Get(name)
	return value.Integer()
}

// Flag reports whether the field of this name is the boolean true.
func (t Table) Flag(name string) bool {
	value, _ := t.Get(name)
	return value.Type == 't' && value.Data[0] != 0
}

// Append adds a field in place, as the built-in append does.
func (t Table) Append(name string, value Value) Table {
	return value.Append(appendShortString(t, name))
}

// Filter returns a copy with the fields that keep accepts.
func (t Table) Filter(keep func(name []byte) bool) Table {
	kept := make(Table, 0, len(t))
	for name, value := range t.All() {
		if keep(name) {
			kept = value.Append(appendShortString(kept, name))
		}
	}
	return kept
}

// With returns a copy in which the field has this value.
func (t Table) With(name string, value Value) Table {
	return t.Without(name).Append(name, value)
}

// Without returns a copy that lacks the field.
func (t Table) Without(name string) Table {
	return t.Filter(func(field []byte) bool { return string(field) != name })
}

// HasPrefixed reports whether any field's name starts with prefix.
func (t Table) HasPrefixed(prefix string) bool {
	for name := range t.All() {
		if bytes.HasPrefix(name, []byte(prefix)) {
			return true
		}
	}
	return false
}

// Validate checks the whole table, nested values included.
func (t Table) Validate() error { return validate(Value{'F', t}, MaxNesting) }

func validate(v Value, depth int) error {
	if v.Type != 'F' && v.Type != 'A' {
		return nil
	}
	if depth == 0 {
		return Errorf(PreconditionFailed, "tables nest deeper than shardproxy's limit of %d", MaxNesting)
	}
	c := cursor{data: v.Data}
	for len(c.data) > 0 {
		if v.Type == 'F' {
			c.shortString()
		}
		if err := validate(c.value(), depth-1); err != nil {
			return err
		}
	}
	return c.finish()
}

// Append encodes the value as an array holds it.
func (v Value) Append(dst []byte) []byte {
	dst = append(dst, v.Type)
	if valueSize(v.Type) == lengthPrefixed {
		return appendLongString(dst, v.Data)
	}
	return append(dst, v.Data...)
}

// Integer returns the value of any integer type.
func (v Value) Integer() (int64, bool) {
	c := cursor{data: v.Data}
	bits := c.unsigned(min(len(v.Data), 8))
	switch v.Type {
	case 'b', 's', 'I', 'l', 'L':
		unused := 64 - 8*len(v.Data)
		return int64(bits) << unused >> unused, true
	case 'B', 'u', 'i':
		return int64(bits), true
	}
	return 0, false
}

// String makes a long string value.
func String(text string) Value { return Value{'S', []byte(text)} }

// Bytes makes a byte array value.
func Bytes(data []byte) Value { return Value{'x', data} }

// Long makes a signed 64-bit value.
func Long(n int64) Value { return Value{'l', binary.BigEndian.AppendUint64(nil, uint64(n))} }

// Timestamp makes a timestamp value from Unix seconds.
func Timestamp(seconds int64) Value { return Value{'T', Long(seconds).Data} }

// Bool makes a boolean value.
func Bool(set bool) Value { return Value{'t', []byte{packBits(set)}} }

// Nested makes a table value.
func Nested(t Table) Value { return Value{'F', t} }

// Array makes an array value.
func Array(elements ...Value) Value {
	array := Value{Type: 'A'}
	for _, element := range elements {
		array.Data = element.Append(array.Data)
	}
	return array
}
