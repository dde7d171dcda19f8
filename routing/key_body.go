package routing

import (
	"bytes"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// MaxInflated is how much of a gzip body is searched for a key. Placement depends on it for good.
const MaxInflated = 1 << 20

// keyBody inflates a body once, when the first source asks for it.
type keyBody struct {
	raw, encoding []byte
	inflater      *inflater
}

type inflater struct {
	source bytes.Reader
	reader gzip.Reader
	out    bytes.Buffer
}

var inflaters = sync.Pool{New: func() any { return new(inflater) }}

// inflate leaves nothing in the buffer if the body is damaged.
func (z *inflater) inflate(raw []byte) {
	z.source.Reset(raw)
	z.out.Reset()
	err := z.reader.Reset(&z.source)
	if err == nil {
		_, err = z.out.ReadFrom(io.LimitReader(&z.reader, MaxInflated+1))
	}
	if err != nil && z.out.Len() <= MaxInflated {
		z.out.Reset()
	}
}

func (z *inflater) release() {
	z.source.Reset(nil)
	inflaters.Put(z)
}

// isGzip also accepts "gzip:UTF-8" and "gzip, UTF-8", where a client names the earlier encoding too.
func (b *keyBody) isGzip() bool {
	name := asString(b.encoding)
	if end := strings.IndexAny(name, ":,"); end >= 0 {
		name = name[:end]
	}
	return (strings.EqualFold(name, "gzip") || strings.EqualFold(name, "x-gzip")) && strings.HasPrefix(asString(b.raw), "\x1f\x8b")
}

// read also reports whether the data was cut off at MaxInflated.
func (b *keyBody) read() (data []byte, cut bool) {
	if !b.isGzip() {
		return b.raw, false
	}
	if b.inflater == nil {
		b.inflater = inflaters.Get().(*inflater)
		b.inflater.inflate(b.raw)
	}
	data = b.inflater.out.Bytes()
	return data[:min(len(data), MaxInflated)], len(data) > MaxInflated
}

func (b *keyBody) json() string {
	data, cut := b.read()
	if cut {
		// The first digits of a number must not pass for all of it.
		data = data[:bytes.LastIndexAny(data, ",]}")+1]
	}
	return asString(data)
}

// ReadableBody returns the body as key sources see it: inflated, if it is gzip, up to MaxInflated.
func ReadableBody(m *wire.Message, properties *wire.Properties) []byte {
	body := keyBody{raw: m.Body, encoding: properties[wire.ContentEncoding]}
	data, _ := body.read()
	if body.inflater != nil {
		data = bytes.Clone(data)
		body.inflater.release()
	}
	return data
}

// followPointer takes one step at a time, because gjson gives the dots around an empty name other meanings.
func followPointer(document string, steps []string) gjson.Result {
	found := gjson.Get(document, steps[0])
	for _, step := range steps[1:] {
		if found.Type != gjson.JSON {
			return gjson.Result{}
		}
		found = gjson.Get(found.Raw, step)
	}
	return found
}

// protobufText finds a field by its numbers. As in every protobuf decoder, the last of several
// values counts. A malformed message has no key, unless it was only cut off.
func protobufText(message []byte, numbers []protowire.Number, cut bool) (text string, found bool) {
	for len(message) > 0 {
		number, kind, tagSize := protowire.ConsumeTag(message)
		if tagSize < 0 {
			break
		}
		value := message[tagSize:]
		size := protowire.ConsumeFieldValue(number, kind, value)
		switch {
		case number != numbers[0]:
		case len(numbers) == 1 && size >= 0:
			text, found = protobufValueText(kind, value), true
		case len(numbers) > 1 && kind == protowire.BytesType:
			if inner, present := protobufText(embeddedIn(value, size), numbers[1:], size < 0); present {
				text, found = inner, true
			}
		}
		if size < 0 {
			break
		}
		message = value[size:]
	}
	if len(message) > 0 && !cut {
		return "", false
	}
	return text, found
}

// embeddedIn returns what there is of an embedded message. The size is negative if it was cut off.
func embeddedIn(value []byte, size int) []byte {
	_, lengthSize := protowire.ConsumeVarint(value)
	switch {
	case lengthSize < 0:
		return nil
	case size < 0:
		return value[lengthSize:]
	}
	return value[lengthSize:size]
}

// protobufValueText has no schema to go by. It reads a varint as int64, and a fixed size as unsigned.
func protobufValueText(kind protowire.Type, value []byte) string {
	switch kind {
	case protowire.VarintType:
		n, _ := protowire.ConsumeVarint(value)
		return strconv.FormatInt(int64(n), 10)
	case protowire.Fixed32Type:
		n, _ := protowire.ConsumeFixed32(value)
		return strconv.FormatUint(uint64(n), 10)
	case protowire.Fixed64Type:
		n, _ := protowire.ConsumeFixed64(value)
		return strconv.FormatUint(n, 10)
	case protowire.BytesType:
		data, _ := protowire.ConsumeBytes(value)
		return asString(data)
	default:
		return ""
	}
}
