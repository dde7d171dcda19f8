package streamwire

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func plain(records ...string) (data fields) {
	for _, record := range records {
		data = append(data.u32(uint32(len(record))), record...)
	}
	return data
}

func subEntry(compression uint8, records uint16, data []byte) fields {
	return append(fields{}.u8(subEntryFlag|compression<<4).u16(records).u32(0).u32(uint32(len(data))), data...)
}

func zipped(data []byte) []byte {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

func TestBrokenSubEntryKeepsItsOffsetsAndItsBytes(t *testing.T) {
	for name, test := range map[string]struct {
		compression uint8
		data        []byte
	}{
		"too few records": {0, plain("a")}, "too many": {0, plain("a", "b", "c")}, "not gzip": {1, []byte("junk")},
		"an unknown codec": {7, plain("a", "b")}, "too large": {1, zipped(plain("a", string(make([]byte, MaxInflated))))},
	} {
		chunk := NewChunk(ChunkHeader{First: 10, Records: 4}, slices.Concat(plain("before"), subEntry(test.compression, 2, test.data), plain("after")))
		for i, want := range []string{"before", string(test.data), "", "after"} {
			if got, err := chunk.Next(); string(got) != want || (err != nil) != (i == 1 || i == 2) {
				t.Errorf("%s: record %d has %d bytes, %v", name, i, len(got), err)
			}
		}
	}
}

func FuzzChunk(f *testing.F) {
	f.Add([]byte(slices.Concat(plain("a"), subEntry(0, 2, plain("b", "c")), subEntry(1, 1, zipped(plain("d"))))))
	for compression := range uint8(5) {
		f.Add([]byte(subEntry(compression, 0, nil).u32(9)))
		f.Add([]byte(subEntry(compression, 3, []byte("junk"))))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		chunk := NewChunk(ChunkHeader{Records: 8, Size: len(data)}, data)
		for chunk.Offset < chunk.End() {
			if record, _ := chunk.Next(); len(record) > chunk.Held() {
				t.Fatalf("a record of %d bytes from %d", len(record), chunk.Held())
			}
		}
	})
}

func FuzzPeerThatIsNoBroker(f *testing.F) {
	f.Add([]byte("HTTP/1.1 400 Bad Request\r\n\r\n"))
	f.Add([]byte("AMQP\x00\x00\x09\x01"))
	for _, key := range []uint16{keyDeliver, keyPublishConfirm, keyConsumerUpdate, keyClose, keyPeerProperties | response} {
		f.Add([]byte(append(fields{}.frameHeader(key, 1, 60).u32(1), bytes.Repeat([]byte{0xff}, 56)...)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		ours, peer := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, peer) }()
		go func() {
			_, _ = peer.Write(data)
			_ = peer.Close()
		}()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if conn, err := Open(ctx, ours, Login{}); err == nil {
			conn.Close()
		}
		if ctx.Err() != nil {
			t.Fatal("Open hung")
		}
	})
}
