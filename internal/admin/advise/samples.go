package advise

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Limits of a sample, which is held in memory.
const (
	MaxMessages = 1_000_000
	maxBytes    = 128 << 20
	// maxHeaderDepth is enough for x-death. No key source reads deeper.
	maxHeaderDepth = 4
)

// ReadSamples reads JSON values, alone, one after another or in an array. Each is a message as the
// management API returns it, or else a message's body. It also reports whether there are more than limit.
func ReadSamples(source io.Reader, limit int) (messages []wire.Message, more bool, err error) {
	data, err := io.ReadAll(io.LimitReader(source, maxBytes+1))
	if err != nil {
		return nil, false, err
	}
	if len(data) > maxBytes {
		return nil, false, fmt.Errorf("the samples are larger than %d MiB", maxBytes>>20)
	}
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\ufeff")))
	for decoder := json.NewDecoder(bytes.NewReader(data)); decoder.InputOffset() < int64(len(data)); {
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return nil, false, fmt.Errorf("sample %d is not JSON in UTF-8: %w", len(messages)+1, err)
		}
		for _, sample := range samplesIn(gjson.ParseBytes(value), limit+1) {
			if len(messages) == limit {
				return messages, true, nil
			}
			m, err := messageOf(sample)
			if err != nil {
				return nil, false, fmt.Errorf("sample %d: %w", len(messages)+1, err)
			}
			messages = append(messages, m)
		}
	}
	if len(messages) == 0 {
		return nil, false, errors.New("there are no samples")
	}
	return messages, false, nil
}

func samplesIn(value gjson.Result, limit int) (samples []gjson.Result) {
	if !value.IsArray() {
		return []gjson.Result{value}
	}
	value.ForEach(func(_, sample gjson.Result) bool {
		samples = append(samples, sample)
		return len(samples) < limit
	})
	return samples
}

func messageOf(sample gjson.Result) (wire.Message, error) {
	payload, encoding, properties := sample.Get("payload"), sample.Get("payload_encoding"), sample.Get("properties")
	// Many bodies have a field "payload" or "properties" of their own, so neither counts alone.
	isMessage := sample.Get("routing_key").Exists() || encoding.Exists() ||
		properties.Exists() && payload.Exists() || properties.Get("headers").Exists()
	switch {
	case !sample.IsObject():
		return wire.Message{}, errors.New("it is not a JSON object")
	case !isMessage:
		return wire.Message{Properties: wire.NoProperties, Body: []byte(sample.Raw)}, nil
	}
	m := wire.Message{Exchange: sample.Get("exchange").String(), RoutingKey: sample.Get("routing_key").String(), Body: []byte(payload.String())}
	var err error
	if encoding.String() == "base64" {
		m.Body, err = base64.StdEncoding.DecodeString(payload.String())
	}
	if err != nil {
		return m, fmt.Errorf("its payload is not base64: %w", err)
	}
	m.Properties, err = encodeProperties(tableOf(properties, maxHeaderDepth+1))
	return m, err
}

// encodeProperties takes the properties by name, as the management API and the firehose give them.
func encodeProperties(named wire.Table) ([]byte, error) {
	var properties wire.Properties
	for name, value := range named.All() {
		property, known := routing.PropertyNamed(string(name))
		number, isNumber := value.Integer()
		switch {
		case string(name) == "headers" && value.Type == 'F':
			properties.SetHeaders(value.Data)
		case !known || value.Type == 'V':
		case property == wire.DeliveryMode, property == wire.Priority:
			properties[property] = []byte{byte(number)}
		case property == wire.CreationTime:
			properties[property] = wire.Long(number).Data
		case isNumber:
			properties[property] = strconv.AppendInt(nil, number, 10)
		case value.Type != 'S' || len(value.Data) > wire.MaxShortString:
			return nil, fmt.Errorf("property %q is not text of at most %d bytes", name, wire.MaxShortString)
		default:
			properties[property] = value.Data
		}
	}
	return properties.Append(nil), nil
}

// tableOf leaves out names that AMQP cannot carry.
func tableOf(object gjson.Result, depth int) (table wire.Table) {
	object.ForEach(func(name, value gjson.Result) bool {
		if len(name.Str) <= wire.MaxShortString {
			table = table.Append(name.Str, valueOf(value, depth-1))
		}
		return true
	})
	return table
}

func valueOf(value gjson.Result, depth int) wire.Value {
	switch {
	case value.Type == gjson.String:
		return wire.String(value.Str)
	case value.IsBool():
		return wire.Bool(value.Bool())
	case value.Type == gjson.Number:
		if integer, err := strconv.ParseInt(value.Raw, 10, 64); err == nil {
			return wire.Long(integer)
		}
		return wire.Value{Type: 'd', Data: binary.BigEndian.AppendUint64(nil, math.Float64bits(value.Num))}
	case value.IsObject() && depth >= 0:
		return wire.Nested(tableOf(value, depth))
	case value.IsArray() && depth >= 0:
		array := wire.Array()
		value.ForEach(func(_, element gjson.Result) bool {
			array.Data = valueOf(element, depth-1).Append(array.Data)
			return true
		})
		return array
	}
	return wire.Value{Type: 'V'}
}
