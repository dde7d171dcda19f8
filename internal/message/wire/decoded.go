package wire

import (
	"encoding/binary"
	"math"
	"time"
)

// Decimal is Value divided by ten to the power of Scale.
type Decimal struct {
	Scale uint8
	Value int32
}

// Decoded converts a validated table to Go's own types.
func (t Table) Decoded() map[string]any {
	table := map[string]any{}
	for name, value := range t.All() {
		table[string(name)] = value.Decoded()
	}
	return table
}

// Decoded converts a validated value. Every integer type becomes int64.
func (v Value) Decoded() any {
	if integer, ok := v.Integer(); ok {
		return integer
	}
	switch v.Type {
	case 't':
		return v.Data[0] != 0
	case 'f':
		return math.Float32frombits(binary.BigEndian.Uint32(v.Data))
	case 'd':
		return math.Float64frombits(binary.BigEndian.Uint64(v.Data))
	case 'D':
		return Decimal{Scale: v.Data[0], Value: int32(binary.BigEndian.Uint32(v.Data[1:]))}
	case 'T':
		return time.Unix(int64(binary.BigEndian.Uint64(v.Data)), 0)
	case 'S':
		return string(v.Data)
	case 'x':
		return v.Data
	case 'F':
		return Table(v.Data).Decoded()
	case 'A':
		elements := []any{}
		for element := range v.Elements() {
			elements = append(elements, element.Decoded())
		}
		return elements
	}
	return nil
}
