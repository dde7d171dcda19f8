package wire

import (
	"encoding/binary"
	"io"
	"sync"
)

const (
	idleBufferSize = 4 << 10
	busyBufferSize = 256 << 10
)

var busyBuffers = sync.Pool{New: func() any { return new([busyBufferSize]byte) }}

// Reader splits a byte stream into frames, one read batch at a time. It holds
// a large buffer only while its reads are large.
type Reader struct {
	// FrameMax is the negotiated frame_max.
	FrameMax int

	source     io.Reader
	idle       []byte
	buffer     []byte
	start, end int
	lastRead   int
}

// NewReader returns a Reader with the handshake's frame limit.
func NewReader(source io.Reader) *Reader {
	idle := make([]byte, idleBufferSize)
	return &Reader{FrameMax: HandshakeFrameMax, source: source, idle: idle, buffer: idle}
}

// Next returns the next buffered frame, or nil when Fill is needed. The frame
// is valid until the next Fill. An error is an *Error and is final.
func (r *Reader) Next() (Frame, error) {
	data := r.buffer[r.start:r.end]
	if len(data) < frameHeaderSize {
		return nil, nil
	}
	size := int(binary.BigEndian.Uint32(data[3:]))
	// The broker tolerates a payload of the full frame_max, as some clients send.
	if size > r.FrameMax {
		return nil, Errorf(FrameError, "type %d, all octets = <<>>: {frame_too_large,%d,%d}",
			data[0], size, r.FrameMax-FrameOverhead)
	}
	total := size + FrameOverhead
	if len(data) < total {
		return nil, nil
	}
	if data[total-1] != frameEnd {
		return nil, Errorf(FrameError, "type %d: {invalid_frame_end_marker,%d}", data[0], data[total-1])
	}
	r.start += total
	return Frame(data[:total:total]), nil
}

// Ahead yields the whole frames that Next has yet to return, and leaves them there.
func (r *Reader) Ahead(yield func(Frame) bool) {
	ahead := *r
	for {
		if frame, _ := ahead.Next(); frame == nil || !yield(frame) {
			return
		}
	}
}

// Fill reads once from the source. Call it only after Next returned nil.
func (r *Reader) Fill() error {
	r.makeRoom()
	n, err := r.source.Read(r.buffer[r.end:])
	r.end += n
	r.lastRead = n
	if n > 0 {
		return nil
	}
	return err
}

// LastRead is the number of bytes that the last Fill brought.
func (r *Reader) LastRead() int { return r.lastRead }

// Read returns the next frame, waiting for it if need be.
func (r *Reader) Read() (Frame, error) {
	for {
		if frame, err := r.Next(); frame != nil || err != nil {
			return frame, err
		}
		if err := r.Fill(); err != nil {
			return nil, err
		}
	}
}

func (r *Reader) makeRoom() {
	partial := r.buffer[r.start:r.end]
	next := r.buffer
	switch {
	case len(partial) == len(r.buffer) && len(r.buffer) >= busyBufferSize:
		next = make([]byte, 2*len(r.buffer))
	case len(r.buffer) == idleBufferSize && r.end == idleBufferSize:
		next = busyBuffers.Get().(*[busyBufferSize]byte)[:]
	case len(partial) == 0 && r.lastRead < idleBufferSize:
		next = r.idle
	}
	r.start, r.end = 0, copy(next, partial)
	if len(r.buffer) == busyBufferSize && len(next) != busyBufferSize {
		busyBuffers.Put((*[busyBufferSize]byte)(r.buffer))
	}
	r.buffer = next
}
