// Package amqpconn is a small AMQP 0-9-1 client for the data path. Properties
// stay encoded, reads are handled in batches, and sending never blocks.
package amqpconn

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const defaultHeartbeat = 10 * time.Second

// Options shape a connection.
type Options struct {
	VHost string
	// Role ends the connection's name.
	Role string
	// Leased is for a connection whose loss gives something to another party.
	// It ends as soon as the broker might have missed its heartbeats.
	Leased bool
	// Pause is called before each read, and may block until ctx ends.
	Pause func(ctx context.Context)
}

// Dial connects to the first endpoint that answers. The context covers only that.
func Dial(ctx context.Context, dialer *rabbit.Dialer, options Options) (*Conn, error) {
	var conn *Conn
	err := dialer.Each(ctx, func(endpoint rabbit.Endpoint) error {
		socket, err := dialer.Socket(ctx, endpoint.Address, endpoint.TLS)
		if err != nil {
			return err
		}
		limit, cancel := context.WithTimeout(ctx, rabbit.DialTimeout)
		defer cancel()
		stop := context.AfterFunc(limit, func() { _ = socket.Close() })
		h := handshake{socket: socket, frames: wire.NewReader(socket)}
		tuned, err := h.run(dialer, endpoint, options)
		if !stop() {
			err = fmt.Errorf("no AMQP handshake: %w", limit.Err())
		}
		if err != nil {
			_ = socket.Close()
			return err
		}
		conn = start(socket, h.frames, tuned, options)
		conn.Version = rabbit.ParseVersion(h.greeting.Properties.Text("version"))
		return nil
	})
	return conn, err
}

type handshake struct {
	socket   net.Conn
	frames   *wire.Reader
	greeting wire.ConnectionStart
}

func (h *handshake) run(dialer *rabbit.Dialer, endpoint rabbit.Endpoint, options Options) (tuned wire.ConnectionTuneOK, err error) {
	if err := h.exchange([]byte(wire.ProtocolHeader), &h.greeting); err != nil {
		return tuned, err
	}
	// The next read overwrites the frame.
	h.greeting.Properties = slices.Clone(h.greeting.Properties)
	var offer wire.ConnectionTune
	login := wire.AppendMethod(nil, 0, &wire.ConnectionStartOK{
		Properties: clientProperties(dialer.Name + " " + options.Role),
		Mechanism:  "PLAIN", Response: "\x00" + endpoint.User + "\x00" + endpoint.Password(), Locale: "en_US",
	})
	if err := h.exchange(login, &offer); err != nil {
		return tuned, err
	}
	tuned = wire.ConnectionTuneOK{
		ChannelMax: cmp.Or(offer.ChannelMax, math.MaxUint16),
		FrameMax:   min(cmp.Or(offer.FrameMax, wire.MaxFrame), wire.MaxFrame),
		Heartbeat:  uint16(min(math.Ceil(cmp.Or(dialer.Heartbeat, defaultHeartbeat).Seconds()), math.MaxUint16)),
	}
	open := wire.AppendMethod(wire.AppendMethod(nil, 0, &tuned), 0, &wire.ConnectionOpen{VHost: options.VHost})
	return tuned, h.exchange(open, wire.ConnectionOpenOKID)
}

func (h *handshake) exchange(request []byte, reply wire.Method) error {
	if _, err := h.socket.Write(request); err != nil {
		return err
	}
	for {
		frame, err := h.frames.Read()
		switch {
		case err != nil:
			return err
		case frame.Method() == wire.ConnectionCloseID:
			return closeReason(frame)
		case frame.Type() != wire.FrameHeartbeat:
			return decodeReply(frame, reply)
		}
	}
}

// decodeReply only checks the kind of a reply that is asked for by its id.
func decodeReply(frame wire.Frame, reply wire.Method) error {
	if reply == frame.Method() {
		return nil
	}
	return wire.Decode(frame, reply)
}

func closeReason(frame wire.Frame) error {
	var closing wire.ConnectionClose
	if err := wire.Decode(frame, &closing); err != nil {
		return err
	}
	return &closing.Reason
}

func clientProperties(name string) wire.Table {
	var capabilities wire.Table
	for _, capability := range []string{
		"authentication_failure_close", "basic.nack", "connection.blocked", "consumer_cancel_notify", "publisher_confirms",
	} {
		capabilities = capabilities.Append(capability, wire.Bool(true))
	}
	return wire.Table{}.
		Append("product", wire.String("shardproxy")).
		Append("connection_name", wire.String(name)).
		Append("capabilities", wire.Nested(capabilities))
}
