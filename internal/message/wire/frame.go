// Package wire encodes and decodes AMQP 0-9-1 for both ends of a connection.
//
// Parsed values alias the bytes they came from unless their type is string,
// so the data path allocates nothing.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ProtocolHeader opens every AMQP 0-9-1 connection.
const ProtocolHeader = "AMQP\x00\x00\x09\x01"

// Frame types.
const (
	FrameMethod    = 1
	FrameHeader    = 2
	FrameBody      = 3
	FrameHeartbeat = 8
)

const (
	frameEnd        = 0xCE
	frameHeaderSize = 7
	// FrameOverhead is what a frame adds to its payload.
	FrameOverhead = frameHeaderSize + 1
	// HandshakeFrameMax limits frames until the peers have tuned.
	HandshakeFrameMax = 128 << 10
	// MaxFrame limits frames when the peers agree on no limit.
	MaxFrame = 16 << 20
	// MaxBody is the largest body that any RabbitMQ can be set to accept.
	MaxBody = 512 << 20
)

// ErrMalformed reports a payload that does not follow the protocol.
var ErrMalformed = errors.New("malformed AMQP data")

// Heartbeat is a whole heartbeat frame.
var Heartbeat = []byte{FrameHeartbeat, 0, 0, 0, 0, 0, 0, frameEnd}

// Frame is one whole frame as it was on the wire.
type Frame []byte

// Type returns the frame type.
func (f Frame) Type() byte { return f[0] }

// Channel returns the channel number.
func (f Frame) Channel() uint16 { return binary.BigEndian.Uint16(f[1:]) }

// Payload returns what lies between the frame's header and its end marker.
func (f Frame) Payload() []byte { return f[frameHeaderSize : len(f)-1] }

// Method returns the id of a method frame, or 0 for any other frame.
func (f Frame) Method() MethodID {
	if f.Type() != FrameMethod || len(f) < FrameOverhead+4 {
		return 0
	}
	return MethodID(binary.BigEndian.Uint32(f[frameHeaderSize:]))
}

func (f Frame) arguments() []byte { return f.Payload()[4:] }

func beginFrame(dst []byte, frameType byte, channel uint16) []byte {
	return append(dst, frameType, byte(channel>>8), byte(channel), 0, 0, 0, 0)
}

func beginMethod(dst []byte, channel uint16, id MethodID) []byte {
	return binary.BigEndian.AppendUint32(beginFrame(dst, FrameMethod, channel), uint32(id))
}

func endFrame(dst []byte, start int) []byte {
	binary.BigEndian.PutUint32(dst[start+3:], uint32(len(dst)-start-frameHeaderSize))
	return append(dst, frameEnd)
}

// Reply codes.
const (
	ReplySuccess       = 200
	ConnectionForced   = 320
	AccessRefused      = 403
	NotFound           = 404
	ResourceLocked     = 405
	PreconditionFailed = 406
	FrameError         = 501
	SyntaxError        = 502
	CommandInvalid     = 503
	ChannelError       = 504
	UnexpectedFrame    = 505
	ResourceError      = 506
	NotAllowed         = 530
	NotImplemented     = 540
	InternalError      = 541
)

var replyNames = map[uint16]string{
	ConnectionForced: "CONNECTION_FORCED", AccessRefused: "ACCESS_REFUSED", NotFound: "NOT_FOUND",
	ResourceLocked: "RESOURCE_LOCKED", PreconditionFailed: "PRECONDITION_FAILED", FrameError: "FRAME_ERROR",
	SyntaxError: "SYNTAX_ERROR", CommandInvalid: "COMMAND_INVALID", ChannelError: "CHANNEL_ERROR",
	UnexpectedFrame: "UNEXPECTED_FRAME", ResourceError: "RESOURCE_ERROR", NotAllowed: "NOT_ALLOWED",
	NotImplemented: "NOT_IMPLEMENTED", InternalError: "INTERNAL_ERROR",
}

// Error is the reason for which a channel or a connection closes.
type Error struct {
	Code  uint16
	Text  string
	Cause MethodID
}

// Errorf words a reason as the broker does, with the code's name in front.
func Errorf(code uint16, format string, args ...any) *Error {
	return &Error{Code: code, Text: replyNames[code] + " - " + fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return fmt.Sprintf("%d %s", e.Code, e.Text) }

// EndsConnection tells a connection error from one that ends only a channel.
func (e *Error) EndsConnection() bool { return e.Code == ConnectionForced || e.Code >= FrameError }

// HasCode reports whether err is an Error with this reply code.
func HasCode(err error, code uint16) bool {
	var reason *Error
	return errors.As(err, &reason) && reason.Code == code
}
