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

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const (
	// handshakeTimeout is the broker's own.
	handshakeTimeout = 10 * time.Second
	// layoutsTimeout is how long an opening connection waits for its vhost's layouts.
	layoutsTimeout = 5 * time.Second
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
	terms       terms
	vhost       string
}

// terms is what the handshake settled.
type terms struct {
	frameMax   int
	channelMax uint16
	// appChannelMax is the app's own, lower limit, which leaves room for a spare channel.
	appChannelMax uint16
	broker        queuebackend.Version
	// cancelNotify and blockedNotify are capabilities of the app's client.
	cancelNotify, blockedNotify bool
}

func (s *Server) shakeHands(socket net.Conn) (*connection, error) {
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
	vhost := s.engine.Enter(h.vhost)
	layouts, cancel := context.WithTimeout(s.ctx, layoutsTimeout)
	defer cancel()
	// Without the layouts, calls on names that a policy matches fail one by one.
	_ = vhost.Log().Ready(layouts)
	return newConnection(h, vhost), nil
}

// refuse ends a connection that did not open, with the reason if there is one.
func (h *handshake) refuse(err error) {
	if h.broker.socket != nil {
		_ = h.broker.socket.Close()
	}
	_ = h.app.socket.SetDeadline(time.Now().Add(closeTimeout))
	var reason *wire.Error
	if errors.As(err, &reason) {
		_ = h.app.send(&wire.ConnectionClose{Reason: *reason})
	}
	if reason != nil || errors.Is(err, errRefused) || errors.Is(err, errWrongProtocol) {
		h.app.linger()
	}
	_ = h.app.socket.Close()
}

func (h *handshake) run(ctx context.Context) error {
	header := make([]byte, len(wire.ProtocolHeader))
	if _, err := io.ReadFull(h.app.socket, header); err != nil {
		return err
	}
	if string(header) != wire.ProtocolHeader {
		_, _ = io.WriteString(h.app.socket, wire.ProtocolHeader)
		return errWrongProtocol
	}
	start, err := h.dial(ctx)
	if err != nil {
		h.server.logger.Warn("cannot reach the broker for an app", "cause", err)
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = h.broker.socket.Close() })()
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
	dialer := h.server.engine.Dialer()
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
		if _, err = io.WriteString(socket, wire.ProtocolHeader); err == nil {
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
	h.terms.broker = queuebackend.ParseVersion(start.Properties.Text("version"))
	start.Mechanisms = strings.Join(slices.DeleteFunc(strings.Fields(start.Mechanisms), func(m string) bool { return m == "EXTERNAL" }), " ")
	var startOK wire.ConnectionStartOK
	if err := errors.Join(h.app.send(start), h.app.expect(&startOK)); err != nil {
		return nil, err
	}
	borrowsLoopback := isLoopback(h.broker.socket.RemoteAddr()) && !isLoopback(h.app.socket.RemoteAddr())
	if err := checkLogin(startOK.Mechanism, startOK.Response, borrowsLoopback); err != nil {
		return nil, err
	}
	capabilities, _ := startOK.Properties.Get("capabilities")
	h.terms.cancelNotify = wire.Table(capabilities.Data).Flag("consumer_cancel_notify")
	h.terms.blockedNotify = wire.Table(capabilities.Data).Flag("connection.blocked")
	startOK.Properties = startOK.Properties.With("shardproxy", wire.Nested(wire.Table{}.
		Append("member", wire.String(h.server.engine.Member())).Append("client", wire.String(h.app.socket.RemoteAddr().String()))))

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
	h.terms.frameMax = int(min(chosen.FrameMax, wire.MaxFrame))
	if chosen.FrameMax == 0 {
		h.terms.frameMax = wire.MaxFrame
	}
	// The broker refuses a frame_max that is too small; until then it must do no harm.
	h.terms.frameMax = max(h.terms.frameMax, 2*wire.FrameOverhead)
	h.app.heartbeat = time.Duration(chosen.Heartbeat) * time.Second
	if chosen.Heartbeat == 0 {
		chosen.Heartbeat = defaultHeartbeat
	}
	h.broker.heartbeat = time.Duration(chosen.Heartbeat) * time.Second
	h.terms.appChannelMax = chosen.ChannelMax
	if chosen.ChannelMax != 0 && chosen.ChannelMax < offer.ChannelMax {
		chosen.ChannelMax++
	}
	h.terms.channelMax = chosen.ChannelMax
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
	h.app.reader.FrameMax, h.broker.reader.FrameMax = h.terms.frameMax, wire.MaxFrame
	return nil
}

func (h *handshake) relayFromBroker() (wire.Frame, error) {
	frame, err := h.broker.nextMethod()
	if err != nil {
		return nil, err
	}
	if _, err := h.app.socket.Write(frame); err != nil {
		return nil, err
	}
	if frame.Method() == wire.ConnectionCloseID {
		_ = h.broker.send(wire.ConnectionCloseOKID)
		return nil, errRefused
	}
	return frame, nil
}
