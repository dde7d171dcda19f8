package mainjob_test

import (
	"errors"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestRequestsPastALimitAreRefusedAtOnce(t *testing.T) {
	t.Parallel()
	vhost, sidecar := start(t, ordersPolicy, "stream")
	rig.DeclareQueue(t, sidecar.Dial(t), "orders", nil)
	refused := func(what string, err error, code int, words string) {
		t.Helper()
		if reason := new(amqp.Error); !errors.As(err, &reason) || reason.Code != code || !strings.Contains(reason.Reason, words) {
			t.Errorf("%s: got %v, want %d with %q", what, err, code, words)
		}
	}
	consume := func(arguments amqp.Table) error {
		_, err := rig.Channel(t, sidecar.Dial(t)).Consume("orders", "", false, false, false, false, arguments)
		return err
	}
	nested := func(depth int) (table amqp.Table) {
		for range depth {
			table = amqp.Table{"deeper": table}
		}
		return table
	}
	rig.Check(t, "deep tables", consume(nested(wire.MaxNesting-2)))
	refused("deeper tables", consume(nested(wire.MaxNesting+2)), amqp.FrameError, "nest deeper than 128")
	rig.Check(t, "a long group name", consume(amqp.Table{"x-shardproxy-group": strings.Repeat("g", 128)}))
	refused("a longer one", consume(amqp.Table{"x-shardproxy-group": strings.Repeat("g", 129)}), amqp.PreconditionFailed, "too long")

	// Only the header of the huge body is sent. What a transaction holds counts toward the limit.
	publish := func() []byte { return wire.AppendPublish(nil, 1, "", "orders", false) }
	for _, c := range []struct{ held, size int }{{0, 2 * wire.MaxBody}, {2 << 20, 47 << 20}} {
		client := dialRaw(t, sidecar.Address)
		client.open(vhost)
		client.exchange(wire.AppendMethod(nil, 1, wire.TxSelectID), wire.TxSelectOKID)
		frames := wire.AppendContent(publish(), 1, wire.NoProperties, make([]byte, c.held), smallFrameMax)
		_, err := client.socket.Write(append(frames, wire.AppendContentHeader(publish(), 1, wire.NoProperties, uint64(c.size))...))
		rig.Check(t, "write", err)
		frame, err := client.reader.Read()
		rig.Check(t, "read", err)
		var closing wire.ChannelClose
		rig.Check(t, "decode a channel.close", wire.Decode(frame, &closing))
		refused("a huge body", &amqp.Error{Code: int(closing.Reason.Code), Reason: closing.Reason.Text}, amqp.PreconditionFailed, "limit of 50331648")
	}
}
