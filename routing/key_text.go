package routing

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// This file turns values into the text that is hashed. Placement depends on that text for good.

// asString does not copy, so the result is good only while data is unchanged.
func asString(data []byte) string { return unsafe.String(unsafe.SliceData(data), len(data)) }

func headerText(value wire.Value) string {
	if integer, ok := value.Integer(); ok {
		return strconv.FormatInt(integer, 10)
	}
	switch value.Type {
	case 'S', 'x':
		return asString(value.Data)
	case 'T':
		return propertyText(wire.CreationTime, value.Data)
	case 'D':
		unscaled := int32(binary.BigEndian.Uint32(value.Data[1:]))
		return numberText(fmt.Sprintf("%de-%d", unscaled, value.Data[0]))
	case 'f', 'd':
		return numberText(fmt.Sprint(value.Decoded()))
	case 't':
		return strconv.FormatBool(value.Data[0] != 0)
	}
	return ""
}

func propertyText(property wire.Property, value []byte) string {
	switch {
	case value == nil:
		return ""
	case property == wire.DeliveryMode, property == wire.Priority:
		return strconv.Itoa(int(value[0]))
	case property == wire.CreationTime:
		return strconv.FormatUint(binary.BigEndian.Uint64(value), 10)
	}
	return asString(value)
}

func jsonText(result gjson.Result) string {
	switch result.Type {
	case gjson.String:
		return result.Str
	case gjson.Number:
		return numberText(result.Raw)
	case gjson.True, gjson.False:
		return result.Raw
	default:
		return ""
	}
}

// numberText writes 7.0 and 7e0 as 7 and -0 as 0, and leaves integers of any size exact.
func numberText(literal string) string {
	if literal != "-0" && !strings.ContainsAny(literal, ".eE") {
		return literal
	}
	number, err := strconv.ParseFloat(literal, 64)
	if err != nil {
		return literal
	}
	if number == 0 {
		return "0"
	}
	return strconv.FormatFloat(number, 'f', -1, 64)
}
