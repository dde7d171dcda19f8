package rabbit_test

import (
	"errors"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func connect(t *testing.T, vhost *rig.VHost) *rabbit.Connection {
	connection, err := vhost.Dialer().Connect(t.Context(), vhost.Name, "test")
	rig.Check(t, "connect", err)
	t.Cleanup(connection.Shutdown)
	return connection
}

func TestOnlyATopologysRefusalsCanReachAnApp(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	_, err := connect(t, vhost).Inspect("absent")
	if !errors.Is(err, rabbit.ErrNoQueue) || !errors.Is(err, rabbit.ErrNotFound) || wire.HasCode(err, wire.NotFound) {
		t.Errorf("on a connection: %v", err)
	}
	topology := rabbit.NewTopology(vhost.Dialer(), vhost.Name)
	defer topology.Close()
	if _, err := topology.Inspect(t.Context(), "absent"); !errors.Is(err, rabbit.ErrNoQueue) || !wire.HasCode(err, wire.NotFound) {
		t.Errorf("on a topology: %v", err)
	}
}

func TestAWrongVHostIsToldFromAWrongPassword(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	dialer := vhost.Dialer()
	if _, err := dialer.Connect(t.Context(), vhost.Name+"-absent", "test"); !errors.Is(err, rabbit.ErrNotAllowed) || errors.Is(err, rabbit.ErrAccessRefused) {
		t.Errorf("a wrong vhost: %v", err)
	}
	dialer.Endpoints[0].Password = func() string { return "wrong" }
	if _, err := dialer.Connect(t.Context(), vhost.Name, "test"); !errors.Is(err, rabbit.ErrAccessRefused) {
		t.Errorf("a wrong password: %v", err)
	}
}

func TestAHeldQueueLocksOthersOutUntilItIsLost(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	holder, lost := connect(t, vhost), make(chan bool, 1)
	channel, err := holder.Channel()
	rig.Check(t, "open", err)
	rig.Check(t, "hold", channel.Hold("lock", func([]byte) {}, func() { lost <- true }))
	if _, err := connect(t, vhost).Inspect("lock"); !errors.Is(err, rabbit.ErrLocked) || len(lost) > 0 {
		t.Errorf("a rival got %v", err)
	}
	rig.Check(t, "delete", holder.Do(func(channel *rabbit.Channel) error { return channel.DeleteQueue("lock") }))
	rig.Receive(t, lost)
}

func TestNestedArgumentsReachTheBroker(t *testing.T) {
	t.Parallel()
	decimal := wire.Value{Type: 'D', Data: []byte{1, 0, 0, 0, 7}}
	arguments := wire.Table{}.Append("nested", wire.Array(wire.Nested(wire.Table{}.Append("decimal", decimal))))
	rig.Check(t, "declare", connect(t, rig.Shared(t).NewVHost(t)).Do(func(channel *rabbit.Channel) error {
		_, err := channel.DeclareQueue("q", true, arguments)
		return err
	}))
}
