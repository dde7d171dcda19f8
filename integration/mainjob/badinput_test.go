package mainjob_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const smallFrameMax = 8192

// rawClient sends what no client library would.
type rawClient struct {
	t      *testing.T
	socket net.Conn
	reader *wire.Reader
}

func dialRaw(t *testing.T, address string) *rawClient {
	socket, err := net.Dial("tcp", address)
	rig.Check(t, "dial", err)
	t.Cleanup(func() { _ = socket.Close() })
	rig.Check(t, "set a deadline", socket.SetDeadline(time.Now().Add(rig.Patience)))
	return &rawClient{t, socket, wire.NewReader(socket)}
}

func (c *rawClient) exchange(request []byte, reply wire.MethodID) {
	c.t.Helper()
	_, err := c.socket.Write(request)
	rig.Check(c.t, "write", err)
	if frame, err := c.reader.Read(); err != nil || frame.Method() != reply {
		c.t.Fatalf("got %q, %v; want method %x", frame, err, reply)
	}
}

func (c *rawClient) open(vhost *rig.VHost) {
	admin := vhost.Broker.Admin
	c.exchange([]byte(wire.ProtocolHeader), wire.ConnectionStartID)
	login := &wire.ConnectionStartOK{Mechanism: "PLAIN", Response: "\x00" + admin.Name + "\x00" + admin.Password, Locale: "en_US"}
	c.exchange(wire.AppendMethod(nil, 0, login), wire.ConnectionTuneID)
	tune := wire.AppendMethod(nil, 0, &wire.ConnectionTuneOK{ChannelMax: 2, FrameMax: smallFrameMax})
	c.exchange(wire.AppendMethod(tune, 0, &wire.ConnectionOpen{VHost: vhost.Name}), wire.ConnectionOpenOKID)
	c.exchange(wire.AppendMethod(nil, 1, &wire.ChannelOpen{}), wire.ChannelOpenOKID)
}

// closeCode returns the code with which the peer closes the connection, or 0.
func (c *rawClient) closeCode() uint16 {
	for {
		frame, err := c.reader.Read()
		if err != nil {
			return 0
		}
		if closing := new(wire.ConnectionClose); wire.Decode(frame, closing) == nil {
			return closing.Reason.Code
		}
	}
}

func TestBadInputEndsThatConnectionAlone(t *testing.T) {
	t.Parallel()
	vhost, sidecar := start(t, ordersPolicy, "classic")
	bystander := sidecar.Dial(t)
	rig.DeclareQueue(t, bystander, "orders", nil)
	var history traffic.History
	history.Consume(t, bystander, traffic.ConsumerOptions{Queue: "orders"})
	stop := history.NewPublisher(t, bystander, traffic.PublisherOptions{Queue: "orders"}).Start(t, 100)
	stalled := []*rawClient{dialRaw(t, sidecar.Address), dialRaw(t, sidecar.Address)}
	stalled[1].exchange([]byte(wire.ProtocolHeader), wire.ConnectionStartID)

	for _, queue := range []string{"plain", "orders"} {
		publish := slices.Clip(wire.AppendPublish(nil, 1, "", queue, false))
		declare := wire.AppendMethod(nil, 1, &wire.QueueDeclare{Queue: queue, Passive: true})
		for name, input := range map[string][]byte{
			"oversized frame":      wire.AppendContent(publish, 1, wire.NoProperties, make([]byte, 2*smallFrameMax), 1<<20),
			"wrong end marker":     append(slices.Clone(declare[:len(declare)-1]), 0),
			"unknown frame type":   {9, 0, 1, 0, 0, 0, 0, 0xCE},
			"unopened channel":     wire.AppendMethod(nil, 7, &wire.QueueDeclare{Queue: queue}),
			"channel opened twice": wire.AppendMethod(nil, 1, &wire.ChannelOpen{}),
			"one channel too many": wire.AppendMethod(wire.AppendMethod(nil, 2, &wire.ChannelOpen{}), 3, &wire.ChannelOpen{}),
			"method for a header":  append(publish, declare...),
			"method for a body":    append(wire.AppendContentHeader(publish, 1, wire.NoProperties, 5), declare...),
			"header out of place":  wire.AppendContentHeader(nil, 1, wire.NoProperties, 0),
			"truncated method":     wire.AppendMethod(nil, 1, wire.QueueDeclareID),
		} {
			var codes []uint16
			for _, address := range []string{vhost.Broker.Address, sidecar.Address} {
				client := dialRaw(t, address)
				client.open(vhost)
				_, err := client.socket.Write(input)
				rig.Check(t, "write", err)
				codes = append(codes, client.closeCode())
			}
			if codes[0] != codes[1] || codes[0] == 0 {
				t.Errorf("%s on %s: the broker closes with %d, the sidecar with %d", name, queue, codes[0], codes[1])
			}
		}
	}

	wrong := dialRaw(t, sidecar.Address)
	_, err := io.WriteString(wrong.socket, "GET / HTTP/1.1\r\n\r\n")
	rig.Check(t, "write", err)
	if answer, err := io.ReadAll(wrong.socket); err != nil || string(answer) != wire.ProtocolHeader {
		t.Errorf("a wrong header was answered with %q, %v", answer, err)
	}
	for _, client := range stalled {
		if _, err := io.ReadAll(client.socket); os.IsTimeout(err) {
			t.Error("a stalled handshake was left open")
		}
	}
	rig.Check(t, "the bystander's publishes", stop())
	history.AwaitAll(t)
	history.Check(t)
	history.CheckNoRepeats(t)
}

func TestFramesMayArriveAByteAtATime(t *testing.T) {
	vhost, sidecar := start(t, ordersPolicy, "stream")
	link := rig.NewRelay(t, sidecar.Address)
	link.Slice(1)
	app := rig.Dial(t, vhost.URLAt(link.Addr()))
	rig.DeclareQueue(t, app, "orders", nil)
	var history traffic.History
	history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 50)
	history.AwaitAll(t)
	history.Check(t)
}

func TestConnectionsPastTheLimitAreRefused(t *testing.T) {
	sidecar := rig.StartSidecar(t, rig.Shared(t).NewVHost(t), rig.SidecarOptions{Settings: map[string]any{"max_connections": 1}})
	first := sidecar.Dial(t)
	if answer, _ := io.ReadAll(dialRaw(t, sidecar.Address).socket); len(answer) > 0 || !strings.Contains(sidecar.Log(), "max_connections") {
		t.Errorf("the second connection got %q, and the log says %s", answer, sidecar.Log())
	}
	rig.DeclareQueue(t, first, "plain", nil)
}

func TestBadSettingStopsStartUpWithKeyAndLine(t *testing.T) {
	file := filepath.Join(rig.TempDir(t), "shardproxy.yaml")
	content := fmt.Sprintf("broker: amqp://u:hunter2@%s/\npolicies:\n  - exchange: x\n    shards: many\n", rig.FreeAddress(t))
	rig.Check(t, "write", os.WriteFile(file, []byte(content), 0o600))
	result := rig.TryCLI(t, "run", "--config", file)
	if result.Code == 0 || !strings.Contains(result.Stderr, "shards") || !strings.Contains(result.Stderr, "line 4") ||
		strings.Contains(result.Stderr, "hunter2") {
		t.Errorf("%+v", result)
	}
}
