package main

import (
	"encoding/binary"
	"io"
	"net"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// serveSink confirms and discards every publish, to show the client's own limit.
func serveSink(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		socket, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer socket.Close()
			_ = discard(socket)
		}()
	}
}

// discard serves a client that publishes on one channel.
func discard(socket net.Conn) error {
	if _, err := io.CopyN(io.Discard, socket, int64(len(wire.ProtocolHeader))); err != nil {
		return err
	}
	out := wire.AppendMethod(nil, 0, &wire.ConnectionStart{Minor: 9, Mechanisms: "PLAIN", Locales: "en_US"})
	reader := wire.NewReader(socket)
	var channel uint16
	var published, confirmed uint64
	for {
		frame, err := reader.Next()
		switch {
		case err != nil:
			return err
		case frame != nil && frame.Type() == wire.FrameBody:
			channel = frame.Channel()
			published++
		case frame != nil:
			out = appendAnswer(out, frame)
		default:
			if published > confirmed {
				out = wire.Settle{Method: wire.BasicAckID, Tag: published, Multiple: true}.Append(out, channel)
				confirmed = published
			}
			if _, err := socket.Write(out); err != nil {
				return err
			}
			out = out[:0]
			if err := reader.Fill(); err != nil {
				return err
			}
		}
	}
}

func appendAnswer(out []byte, request wire.Frame) []byte {
	// These answers have only empty arguments, of that many bytes.
	empty := func(id wire.MethodID, size int) []byte {
		out = binary.BigEndian.AppendUint16(append(out, wire.FrameMethod), request.Channel())
		out = binary.BigEndian.AppendUint32(out, uint32(4+size))
		out = binary.BigEndian.AppendUint32(out, uint32(id))
		return append(append(out, make([]byte, size)...), request[len(request)-1])
	}
	switch request.Method() {
	case wire.ConnectionStartOKID:
		return wire.AppendMethod(out, 0, &wire.ConnectionTune{FrameMax: wire.HandshakeFrameMax})
	case wire.ConnectionOpenID:
		return empty(wire.ConnectionOpenOKID, 1)
	case wire.ChannelOpenID:
		return empty(wire.ChannelOpenOKID, 4)
	case wire.ConfirmSelectID:
		return empty(wire.ConfirmSelectOKID, 0)
	case wire.ConnectionCloseID:
		return empty(wire.ConnectionCloseOKID, 0)
	default:
		return out
	}
}
