package mainjob_test

import (
	"bytes"
	"context"
	"log/slog"
	"runtime"
	"testing"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/sidecar"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// The sidecar runs in this process, beside a client that allocates nothing.
func TestRelayedMessagesCostNoAllocation(t *testing.T) {
	const batch, batches = 500, 20
	vhost := rig.Shared(t).NewVHost(t)
	cfg, err := config.FromArgs("--broker", vhost.URL(), "--listen", "127.0.0.1:0", "--admin", "off", "--gossip", "off",
		"--management", vhost.Broker.ManagementURL, "--queue", "orders", "--key", "routing-key")
	rig.Check(t, "configure", err)
	running, err := sidecar.Start(t.Context(), cfg, slog.New(slog.DiscardHandler))
	rig.Check(t, "start", err)
	t.Cleanup(func() {
		noGrace, cancel := context.WithCancel(context.Background())
		cancel()
		running.Stop(noGrace)
	})
	client := dialRaw(t, running.Address())
	client.open(vhost)
	client.exchange(wire.AppendMethod(nil, 1, &wire.QueueDeclare{Queue: "plain", Durable: true}), wire.QueueDeclareOKID)
	client.exchange(wire.AppendMethod(nil, 1, &wire.ConfirmSelect{}), wire.ConfirmSelectOKID)
	client.exchange(wire.AppendMethod(nil, 1, &wire.BasicConsume{Queue: "plain"}), wire.BasicConsumeOKID)

	publish := wire.AppendContent(wire.AppendPublish(nil, 1, "", "plain", false), 1, wire.NoProperties, make([]byte, 100), smallFrameMax)
	publishes, acks := bytes.Repeat(publish, batch), make([]byte, 0, 32*batch)
	roundTrip := func() {
		_, err := client.socket.Write(publishes)
		rig.Check(t, "publish", err)
		acks = acks[:0]
		for received := 0; received < batch; {
			frame, err := client.reader.Read()
			if err != nil {
				t.Fatal(err)
			}
			if frame.Method() == wire.BasicDeliverID {
				deliver, _ := wire.ParseDeliver(frame)
				acks = wire.Settle{Method: wire.BasicAckID, Tag: deliver.Tag}.Append(acks, 1)
				received++
			}
		}
		_, err = client.socket.Write(acks)
		rig.Check(t, "ack", err)
	}
	roundTrip()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range batches {
		roundTrip()
	}
	runtime.ReadMemStats(&after)
	// What remains is timers, and the buffers that the race detector makes pools drop.
	if each := float64(after.Mallocs-before.Mallocs) / (batch * batches); each > 0.5 {
		t.Errorf("%.2f allocations for each message published, confirmed, delivered and acked", each)
	} else {
		t.Logf("%.3f allocations for each message", each)
	}
}
