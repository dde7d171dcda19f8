package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/session"
)

const (
	// handshakeTimeout is the broker's own.
	handshakeTimeout = 10 * time.Second
	// defaultHeartbeat watches the broker for an app that asks for no heartbeat.
	defaultHeartbeat = 30
)

var (
	errWrongProtocol = errors.New("the protocol header is not AMQP 0-9-1")
	errRefused       = errors.New("the connection was refused")
)

// handshake relays the opening of a connection in lock step.
type handshake struct {
	server      *Server
	app, broker peer
	terms       session.Terms
	vhost       string
}

// peer is one end of a connection that is opening.
type peer struct{ session.Socket }

func newPeer(socket net.Conn) peer {
	return peer{session.Socket{Conn: socket, Reader: wire.NewReader(socket)}}
}

func (s *Server) shakeHands(socket net.Conn) (*handshake, error) {
	h := &handshake{server: s, app: newPeer(socket)}
	ctx, cancel := context.WithTimeout(s.ctx, handshakeTimeout)
	defer cancel()
	stopWatching := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err := h.run(ctx)
	if !stopWatching() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		h.refuse(err)
		return nil, err
	}
	return h, nil
}

// refuse ends a connection that did not open, with the reason if there is one.
func (h *handshake) refuse(err error) {
	if h.broker.Conn != nil {
		_ = h.broker.Close()
	}
	_ = h.app.SetDeadline(time.Now().Add(session.CloseTimeout))
	var reason *wire.Error
	if errors.As(err, &reason) {
		_ = h.app.send(&wire.ConnectionClose{Reason: *reason})
	}
	if reason != nil || errors.Is(err, errRefused) || errors.Is(err, errWrongProtocol) {
		h.app.Linger()
	}
	_ = h.app.Close()
}

func (h *handshake) run(ctx context.Context) error {
	header := make([]byte, len(wire.ProtocolHeader))
	if _, err := io.ReadFull(h.app.Conn, header); err != nil {
		return err
	}
	if string(header) != wire.ProtocolHeader {
		_, _ = io.WriteString(h.app.Conn, wire.ProtocolHeader)
		return errWrongProtocol
	}
	start, err := h.dial(ctx)
	if err != nil {
		h.server.logger.Warn("cannot reach the broker for an app", "cause", err)
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = h.broker.Close() })()
	tune, err := h.authenticate(start)
	if err != nil {
		return err
	}
	if err := h.tune(tune); err != nil {
		return err
	}
	return h.open()
}

func (h *handshake) dial(ctx context.Context) (*wire.ConnectionStart, error) {
	var start wire.ConnectionStart
	dialer := h.server.engine.Dialer
	return &start, dialer.Each(ctx, func(endpoint rabbit.Endpoint) error {
		// An address that hangs must leave time for the others.
		ctx, cancel := context.WithTimeout(ctx, min(rabbit.DialTimeout, handshakeTimeout/time.Duration(len(dialer.Endpoints)+1)))
		defer cancel()
		socket, err := dialer.Socket(ctx, endpoint.Address, endpoint.TLS)
		if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
		h.broker = newPeer(socket)
		_, err = io.WriteString(socket, wire.ProtocolHeader)
		if err == nil {
			err = h.broker.expect(&start)
		}
		if err != nil {
			_ = socket.Close()
			return fmt.Errorf("no greeting: %v", err) //nolint:errorlint // It is not the app's protocol error.
		}
		return nil
	})
}

func (h *handshake) authenticate(start *wire.ConnectionStart) (*wire.ConnectionTune, error) {
	h.terms.Broker = rabbit.ParseVersion(start.Properties.Text("version"))
	start.Mechanisms = strings.Join(slices.DeleteFunc(strings.Fields(start.Mechanisms), func(m string) bool { return m == "EXTERNAL" }), " ")
	var startOK wire.ConnectionStartOK
	if err := errors.Join(h.app.send(start), h.app.expect(&startOK)); err != nil {
		return nil, err
	}
	passesAsLocal := isLoopback(h.broker.RemoteAddr()) && !isLoopback(h.app.RemoteAddr())
	if err := checkLogin(startOK.Mechanism, startOK.Response, passesAsLocal); err != nil {
		return nil, err
	}
	capabilities, _ := startOK.Properties.Get("capabilities")
	h.terms.CancelNotify = wire.Table(capabilities.Data).Flag("consumer_cancel_notify")
	h.terms.BlockedNotify = wire.Table(capabilities.Data).Flag("connection.blocked")
	startOK.Properties = startOK.Properties.With("shardproxy", wire.Nested(wire.Table{}.
		Append("member", wire.String(h.server.engine.ID)).Append("client", wire.String(h.app.RemoteAddr().String()))))

	for answer := wire.Method(&startOK); ; {
		if err := h.broker.send(answer); err != nil {
			return nil, err
		}
		frame, err := h.relayFromBroker()
		if err != nil {
			return nil, err
		}
		if frame.Method() != wire.ConnectionSecureID {
			var tune wire.ConnectionTune
			return &tune, wire.Decode(frame, &tune)
		}
		var secureOK wire.ConnectionSecureOK
		if err := h.app.expect(&secureOK); err != nil {
			return nil, err
		}
		answer = &secureOK
	}
}

func (h *handshake) tune(offer *wire.ConnectionTune) error {
	var chosen wire.ConnectionTuneOK
	if err := h.app.expect(&chosen); err != nil {
		return err
	}
	h.terms.FrameMax = int(min(chosen.FrameMax, wire.MaxFrame))
	if chosen.FrameMax == 0 {
		h.terms.FrameMax = wire.MaxFrame
	}
	// The broker refuses a frame_max that is too small; until then it must do no harm.
	h.terms.FrameMax = max(h.terms.FrameMax, 2*wire.FrameOverhead)
	h.app.Heartbeat = time.Duration(chosen.Heartbeat) * time.Second
	if chosen.Heartbeat == 0 {
		chosen.Heartbeat = defaultHeartbeat
	}
	h.broker.Heartbeat = time.Duration(chosen.Heartbeat) * time.Second
	h.terms.AppChannelMax = chosen.ChannelMax
	if chosen.ChannelMax != 0 && chosen.ChannelMax < offer.ChannelMax {
		chosen.ChannelMax++
	}
	h.terms.ChannelMax = chosen.ChannelMax
	return h.broker.send(&chosen)
}

func (h *handshake) open() error {
	var open wire.ConnectionOpen
	if err := h.app.expect(&open); err != nil {
		return err
	}
	h.vhost = open.VHost
	// The broker may have refused the tuning already, and its reason says more.
	_ = h.broker.send(&open)
	if _, err := h.relayFromBroker(); err != nil {
		return err
	}
	h.app.Reader.FrameMax, h.broker.Reader.FrameMax = h.terms.FrameMax, wire.MaxFrame
	return nil
}

func (h *handshake) relayFromBroker() (wire.Frame, error) {
	frame, err := h.broker.nextMethod()
	if err != nil {
		return nil, err
	}
	if _, err := h.app.Write(frame); err != nil {
		return nil, err
	}
	if frame.Method() == wire.ConnectionCloseID {
		_ = h.broker.send(wire.ConnectionCloseOKID)
		return nil, errRefused
	}
	return frame, nil
}

func (p *peer) send(method wire.Method) error {
	_, err := p.Write(wire.AppendMethod(nil, 0, method))
	return err
}

func (p *peer) nextMethod() (wire.Frame, error) {
	for {
		frame, err := p.Reader.Read()
		if err != nil || frame.Type() != wire.FrameHeartbeat {
			return frame, err
		}
	}
}

func (p *peer) expect(method wire.Method) error {
	frame, err := p.nextMethod()
	switch {
	case err != nil:
		return err
	case frame.Method() == wire.ConnectionCloseID:
		_ = p.send(wire.ConnectionCloseOKID)
		return errRefused
	case frame.Channel() != 0 || wire.Decode(frame, method) != nil:
		return wire.Errorf(wire.CommandInvalid, "unexpected or malformed frame while the connection opens")
	}
	return nil
}
