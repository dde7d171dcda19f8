package wire

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"
)

func sampleFrames(bodySize, frameMax int) []byte {
	body := make([]byte, bodySize)
	for i := range body {
		body[i] = byte(i % 251)
	}
	stream := AppendContent(AppendPublish(nil, 1, "exchange", "key", true), 1, NoProperties, body, frameMax)
	return Settle{Method: BasicAckID, Tag: 9}.Append(append(stream, Heartbeat...), 1)
}

func readAll(r *Reader) (frames []Frame, err error) {
	for {
		frame, err := r.Read()
		if err != nil {
			return frames, err
		}
		frames = append(frames, slices.Clone(frame))
	}
}

func TestFramesCutAtEveryByte(t *testing.T) {
	stream := sampleFrames(idleBufferSize+500, 2048)
	for cut := range stream {
		frames, err := readAll(NewReader(io.MultiReader(bytes.NewReader(stream[:cut]), iotest.DataErrReader(bytes.NewReader(stream[cut:])))))
		if !errors.Is(err, io.EOF) || len(frames) != 7 || !bytes.Equal(slices.Concat(frames...), stream) {
			t.Fatalf("cut at %d: %d frames, %v", cut, len(frames), err)
		}
	}
}

func TestBufferGrowsForLargeFramesAndShrinksWhenIdle(t *testing.T) {
	for _, size := range []int{idleBufferSize, busyBufferSize - FrameOverhead, busyBufferSize, 3 << 20} {
		stream := sampleFrames(size, MaxFrame)
		r := NewReader(io.MultiReader(iotest.HalfReader(bytes.NewReader(stream)), bytes.NewReader(Heartbeat)))
		r.FrameMax = MaxFrame
		if frames, _ := readAll(r); !bytes.Equal(slices.Concat(frames...), slices.Concat(stream, Heartbeat)) {
			t.Errorf("a body of %d bytes changed", size)
		}
		if len(r.buffer) != idleBufferSize {
			t.Errorf("after a body of %d bytes an idle reader holds %d", size, len(r.buffer))
		}
	}
}

func TestBadFramesAreRefused(t *testing.T) {
	for want, stream := range map[string][]byte{
		"501 FRAME_ERROR - type 3, all octets = <<>>: {frame_too_large,8193,8184}": {FrameBody, 0, 1, 0, 0, 0x20, 1},
		"501 FRAME_ERROR - type 8: {invalid_frame_end_marker,0}":                   {FrameHeartbeat, 0, 0, 0, 0, 0, 0, 0},
	} {
		r := NewReader(bytes.NewReader(stream))
		r.FrameMax = 8192
		if _, err := r.Read(); !HasCode(err, FrameError) || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestDataPathAllocatesNothing(t *testing.T) {
	sent := Properties{Headers: Table{}.Append("id", Long(7)), DeliveryMode: {2}}
	m := &Message{Exchange: "x", RoutingKey: "k", Properties: sent.Append(nil), Body: make([]byte, 100)}
	source, out := bytes.NewReader(nil), make([]byte, 0, 1024)
	r := NewReader(source)
	next := func() Frame {
		frame, err := r.Read()
		must(t, err)
		return frame
	}
	var properties Properties
	allocations := testing.AllocsPerRun(100, func() {
		out = AppendDeliver(AppendPublish(out[:0], 1, "x", "k", false), 1, "tag", 1, false, m)
		source.Reset(AppendContent(Settle{Method: BasicAckID}.Append(out, 1), 1, m.Properties, m.Body, 4096))
		_, publishErr := ParsePublish(next())
		_, deliverErr := ParseDeliver(next())
		_, settleErr := ParseSettle(next())
		_, encoded, headerErr := ParseContentHeader(next())
		for _, err := range [...]error{publishErr, deliverErr, settleErr, headerErr, ParseProperties(encoded, &properties), properties.Headers().Validate()} {
			must(t, err)
		}
		if id, _ := properties.Headers().Integer("id"); id != 7 || len(next().Payload()) != len(m.Body) {
			t.Fatal("the message changed")
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations for each message", allocations)
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(sampleFrames(40, 32))
	f.Add([]byte(ProtocolHeader))
	f.Add([]byte{FrameMethod, 0, 0, 0, 0, 0, 1, 0, frameEnd, FrameHeader, 0, 0, 0, 0, 0, 0, frameEnd})
	f.Fuzz(func(t *testing.T, stream []byte) {
		whole, wholeErr := readAll(NewReader(bytes.NewReader(stream)))
		sliced, slicedErr := readAll(NewReader(iotest.OneByteReader(bytes.NewReader(stream))))
		if len(whole) != len(sliced) || wholeErr.Error() != slicedErr.Error() || !bytes.HasPrefix(stream, slices.Concat(sliced...)) {
			t.Fatalf("whole: %d frames, %v; by the byte: %d frames, %v", len(whole), wholeErr, len(sliced), slicedErr)
		}
		for _, frame := range whole {
			if _, _, err := ParseContentHeader(frame); err == nil && frame.Method() != 0 {
				t.Fatal("a frame is both a header and a method")
			}
		}
	})
}
