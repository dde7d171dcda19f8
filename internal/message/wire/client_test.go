package wire

import (
	"bytes"
	"io"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// peer faces amqp091-go, whose codec is the independent check on ours.
type peer struct {
	*testing.T
	socket  net.Conn
	reader  *Reader
	channel *amqp.Channel
}

const peerFrameMax = 4096

func (p *peer) next() Frame {
	p.Helper()
	frame, err := p.reader.Read()
	must(p, err)
	return bytes.Clone(frame)
}

func (p *peer) send(frames []byte) {
	_, err := p.socket.Write(frames)
	must(p, err)
}

func (p *peer) expect(want []byte) {
	p.Helper()
	if got := p.next(); !bytes.Equal(got, want) {
		p.Errorf("the client wrote %q, we write %q", got, want)
	}
}

func connectClient(t *testing.T) *peer {
	ours, theirs := net.Pipe()
	t.Cleanup(func() { _ = ours.Close() })
	must(t, ours.SetDeadline(time.Now().Add(30*time.Second)))
	p := &peer{T: t, socket: ours, reader: NewReader(ours)}
	opened := make(chan *amqp.Channel, 1)
	go func() {
		defer close(opened)
		if connection, err := amqp.Open(theirs, amqp.Config{SASL: []amqp.Authentication{&amqp.PlainAuth{Username: "u", Password: "p"}}, Vhost: "/v"}); err == nil {
			channel, _ := connection.Channel()
			opened <- channel
		}
	}()
	_, err := io.ReadFull(ours, make([]byte, len(ProtocolHeader)))
	must(t, err)
	p.send(AppendMethod(nil, 0, &ConnectionStart{Minor: 9, Mechanisms: "PLAIN", Locales: "en_US"}))
	var login ConnectionStartOK
	if must(t, Decode(p.next(), &login)); login.Response != "\x00u\x00p" {
		t.Errorf("%+v", login)
	}
	p.send(AppendMethod(nil, 0, &ConnectionTune{ChannelMax: 7, FrameMax: peerFrameMax}))
	p.expect(AppendMethod(nil, 0, &ConnectionTuneOK{ChannelMax: 7, FrameMax: peerFrameMax}))
	p.expect(AppendMethod(nil, 0, &ConnectionOpen{VHost: "/v"}))
	p.send(methodFrame(0, ConnectionOpenOKID, []byte{0}))
	p.expect(AppendMethod(nil, 1, &ChannelOpen{}))
	p.send(methodFrame(1, ChannelOpenOKID, make([]byte, 4)))
	p.channel = <-opened
	return p
}

func TestMethodsAreEncodedAsTheClientDoes(t *testing.T) {
	p := connectClient(t)
	c, theirs, ours := p.channel, amqp.Table{"a": int64(1)}, Table{}.Append("a", Long(1))
	// call runs a client's call, and compares what it writes and what it returns.
	call := func(request []byte, reply Method, want any, do func() (any, error)) {
		t.Helper()
		result := make(chan []any, 1)
		go func() {
			got, err := do()
			result <- []any{got, err}
		}()
		if p.expect(request); reply != nil {
			p.send(AppendMethod(nil, 1, reply))
		}
		if got := <-result; !reflect.DeepEqual(got, []any{want, nil}) {
			t.Errorf("the client returned %v, want %v", got, want)
		}
	}
	m := func(method Method) []byte { return AppendMethod(nil, 1, method) }
	call(m(&ExchangeDeclare{Exchange: "x", Type: "topic", Durable: true, Internal: true, Arguments: ours}), ExchangeDeclareOKID, nil,
		func() (any, error) { return nil, c.ExchangeDeclare("x", "topic", true, false, true, false, theirs) })
	call(m(&ExchangeDelete{Exchange: "x", IfUnused: true}), ExchangeDeleteOKID, nil, func() (any, error) { return nil, c.ExchangeDelete("x", true, false) })
	call(m(&ExchangeBind{Destination: "d", Source: "s", RoutingKey: "k", Arguments: ours}), ExchangeBindOKID, nil,
		func() (any, error) { return nil, c.ExchangeBind("d", "k", "s", false, theirs) })
	call(m(&ExchangeUnbind{Destination: "d", Source: "s", RoutingKey: "k"}), ExchangeUnbindOKID, nil,
		func() (any, error) { return nil, c.ExchangeUnbind("d", "k", "s", false, nil) })
	call(m(&QueueDeclare{Queue: "q", Durable: true, AutoDelete: true, Arguments: ours}), &QueueDeclareOK{Queue: "q", Messages: 1, Consumers: 2},
		amqp.Queue{Name: "q", Messages: 1, Consumers: 2}, func() (any, error) { return c.QueueDeclare("q", true, true, false, false, theirs) })
	call(m(&QueueBind{Queue: "q", Exchange: "x", RoutingKey: "k"}), QueueBindOKID, nil, func() (any, error) { return nil, c.QueueBind("q", "k", "x", false, nil) })
	call(m(&QueueUnbind{Queue: "q", Exchange: "x", RoutingKey: "k"}), QueueUnbindOKID, nil, func() (any, error) { return nil, c.QueueUnbind("q", "k", "x", nil) })
	call(m(&QueuePurge{Queue: "q"}), &QueuePurgeOK{3}, 3, func() (any, error) { return c.QueuePurge("q", false) })
	call(m(&QueueDelete{Queue: "q", IfEmpty: true}), &QueueDeleteOK{4}, 4, func() (any, error) { return c.QueueDelete("q", false, true, false) })
	call(m(&BasicQos{PrefetchCount: 5, Global: true}), BasicQosOKID, nil, func() (any, error) { return nil, c.Qos(5, 0, true) })
	call(m(&BasicConsume{Queue: "q", Tag: "t", NoAck: true, Arguments: ours}), &BasicConsumeOK{"t"}, nil, func() (any, error) {
		_, err := c.Consume("q", "t", true, false, false, false, theirs)
		return nil, err
	})
	call(m(&BasicCancel{Tag: "t"}), &BasicCancelOK{"t"}, nil, func() (any, error) { return nil, c.Cancel("t", false) })
	call(m(&BasicGet{Queue: "q", NoAck: true}), &BasicGetEmpty{}, false, func() (any, error) {
		_, found, err := c.Get("q", true)
		return found, err
	})
	call(Settle{Method: BasicAckID, Tag: 1, Multiple: true}.Append(nil, 1), nil, nil, func() (any, error) { return nil, c.Ack(1, true) })
	call(Settle{Method: BasicNackID, Tag: 2, Requeue: true}.Append(nil, 1), nil, nil, func() (any, error) { return nil, c.Nack(2, false, true) })
	call(Settle{Method: BasicRejectID, Tag: 3, Requeue: true}.Append(nil, 1), nil, nil, func() (any, error) { return nil, c.Reject(3, true) })
	call(m(&ConfirmSelect{}), ConfirmSelectOKID, nil, func() (any, error) { return nil, c.Confirm(false) })
}

func TestAClientsMessageComesBackWhole(t *testing.T) {
	p := connectClient(t)
	sent := amqp.Publishing{
		ContentType: "ct", ContentEncoding: "ce", DeliveryMode: 2, Priority: 3, CorrelationId: "ci", ReplyTo: "rt", Expiration: "60",
		MessageId: "mi", Timestamp: time.Unix(1e9, 0), Type: "ty", UserId: "ui", AppId: "ai", Body: []byte(strings.Repeat("body", 3000)),
		Headers: amqp.Table{"l": int64(-1), "S": "é", "x": []byte{0}, "t": true, "f": float32(1.5), "d": 2.5, "V": nil,
			"D": amqp.Decimal{Scale: 2, Value: -5}, "T": time.Unix(5, 0), "A": []any{"a", amqp.Table{"F": int64(1)}}},
	}
	received := make(chan amqp.Delivery, 1)
	go func() {
		defer close(received)
		deliveries, _ := p.channel.Consume("q", "t", false, false, false, true, nil)
		if p.channel.PublishWithContext(t.Context(), "x", "k", true, false, sent) == nil {
			received <- <-deliveries
		}
	}()
	p.next()
	p.expect(AppendPublish(nil, 1, "x", "k", true))
	content := p.next()
	size, encoded, err := ParseContentHeader(content)
	must(t, err)
	var properties Properties
	must(t, ParseProperties(encoded, &properties))
	if headers := properties.Headers().Decoded(); !reflect.DeepEqual(forLibrary(headers), sent.Headers) || string(properties[UserID]) != "ui" {
		t.Errorf("headers %v, properties %q", headers, properties)
	}
	for left := int(size); left > 0; left -= peerFrameMax - FrameOverhead {
		content = append(content, p.next()...)
	}
	ours := AppendContent(nil, 1, properties.Append(nil), sent.Body, peerFrameMax)
	if !bytes.Equal(ours, content) {
		t.Error("we frame the content differently")
	}
	p.send(append(AppendDeliver(nil, 1, "t", 1<<40, true, &Message{Exchange: "x", RoutingKey: "k"}), ours...))
	if got := <-received; got.DeliveryTag != 1<<40 || !got.Redelivered || got.Exchange != "x" || got.RoutingKey != "k" || !bytes.Equal(got.Body, sent.Body) {
		t.Errorf("%+v", got)
	}
}

// forLibrary gives a decoded value the library's names for its types.
func forLibrary(decoded any) any {
	switch value := decoded.(type) {
	case Decimal:
		return amqp.Decimal(value)
	case []any:
		for i, element := range value {
			value[i] = forLibrary(element)
		}
	case map[string]any:
		for name, field := range value {
			value[name] = forLibrary(field)
		}
		return amqp.Table(value)
	}
	return decoded
}
