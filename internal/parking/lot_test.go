package parking

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// member is a sidecar or a command.
type member struct {
	Lot
	t     *testing.T
	ctx   context.Context
	vhost *rig.VHost
}

func newMember(t *testing.T, vhost *rig.VHost, name string) *member {
	dialer := vhost.Dialer()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	m := &member{t: t, ctx: ctx, vhost: vhost, Lot: Lot{
		Queue: "orders", Topology: rabbit.NewTopology(dialer, vhost.Name),
		Publisher: queuebackend.NewPublisher(dialer, vhost.Name, budget.New(copyBytes).Account()),
		Log: controllog.New(controllog.Options{
			Dialer: dialer, VHost: vhost.Name, Member: name, Changed: func(*layout.State) {}, Logger: slog.New(slog.DiscardHandler),
		}),
	}}
	m.Log.Start()
	for _, end := range []func(){cancel, m.Log.Close, m.Topology.Close, m.Publisher.Close} {
		t.Cleanup(end)
	}
	rig.Check(t, "read the log", m.Log.Ready(ctx))
	return m
}

func alone(t *testing.T) *member {
	t.Parallel()
	return newMember(t, rig.Shared(t).NewVHost(t), "alone")
}

func (m *member) connect() *rabbit.Connection {
	connection, err := m.vhost.Dialer().Connect(m.ctx, m.vhost.Name, "test")
	rig.Check(m.t, "connect", err)
	m.t.Cleanup(connection.Shutdown)
	return connection
}

func (m *member) parkAll(bodies ...string) {
	for _, body := range bodies {
		rig.Check(m.t, "park", m.Park(m.ctx, &wire.Message{Body: []byte(body)}))
	}
}

func (m *member) each(r *Reader, visit func(ID, *wire.Message)) {
	for range r.Len() {
		id, message, err := r.Next(m.ctx)
		rig.Check(m.t, "read", err)
		visit(id, message)
	}
}

func (m *member) expect(want ...string) {
	m.t.Helper()
	r, err := m.Read(m.ctx, m.connect())
	rig.Check(m.t, "list", err)
	var got []string
	if m.each(r, func(_ ID, message *wire.Message) { got = append(got, string(message.Body)) }); !slices.Equal(got, want) {
		m.t.Fatalf("parked: %q, want %q", got, want)
	}
}

// purge returns the bodies that it removed.
func (m *member) purge(keeps func(string) bool) (bodies []string) {
	connection := m.connect()
	defer connection.Shutdown()
	e, err := m.Edit(m.ctx, connection)
	rig.Check(m.t, "edit", err)
	var ids []ID
	m.each(&e.Reader, func(id ID, message *wire.Message) {
		if body := string(message.Body); !keeps(body) {
			ids, bodies = append(ids, id), append(bodies, body)
		}
	})
	rig.Check(m.t, "remove", e.Remove(m.ctx, ids))
	rig.Check(m.t, "tidy", e.Tidy(m.ctx))
	return bodies
}

func isKept(body string) bool { return strings.HasPrefix(body, "kept") }

// onDisk joins the bodies of all records in both streams.
func (m *member) onDisk() (all string, streams int) {
	connection := m.connect()
	for turn := range 2 {
		last, err := amqpstream.Last(m.ctx, connection, StreamName(m.Queue, turn))
		if errors.Is(err, rabbit.ErrNoQueue) {
			continue
		}
		rig.Check(m.t, "find the end", err)
		cursor, err := amqpstream.Open(connection, StreamName(m.Queue, turn), 0, readAhead)
		rig.Check(m.t, "read", err)
		for range last.Offset + 1 {
			message, err := cursor.Next(m.ctx)
			rig.Check(m.t, "read", err)
			all += string(message.Body)
		}
		streams++
	}
	return all, streams
}

func TestRemovedMessagesLeaveTheDisk(t *testing.T) {
	m := alone(t)
	var kept []string
	for round := range 3 {
		kept = append(kept, fmt.Sprint("kept", round))
		m.parkAll(strings.Repeat("waste", 1000), kept[round])
		m.purge(isKept)
		m.expect(kept...)
		if all, streams := m.onDisk(); all != strings.Join(kept, "") || streams != 1 {
			t.Fatalf("%d streams hold %q", streams, all)
		}
	}
	m.purge(func(string) bool { return false })
	if all, streams := m.onDisk(); streams != 0 {
		t.Errorf("%d streams hold %q", streams, all)
	}
}

func TestParkingDuringPurgesLosesNothing(t *testing.T) {
	command := alone(t)
	sidecar := newMember(t, command.vhost, "sidecar")
	stop, parked := make(chan struct{}), make(chan []string)
	go func() {
		var bodies []string
		for n := 0; ; n++ {
			select {
			case <-stop:
				parked <- bodies
				return
			default:
			}
			body := fmt.Sprint(n)
			if sidecar.Park(sidecar.ctx, &wire.Message{Body: []byte(body)}) == nil {
				bodies = append(bodies, body)
			}
		}
	}()
	var removed []string
	rig.Eventually(t, "several turns end", func() bool {
		removed = append(removed, command.purge(isKept)...)
		return command.turn() >= 5
	})
	close(stop)
	confirmed := <-parked
	removed = append(removed, command.purge(isKept)...)
	for _, body := range confirmed {
		if !slices.Contains(removed, body) {
			t.Errorf("message %s of %d is lost", body, len(confirmed))
		}
	}
}

func TestAnEndedTurnIsFinishedByTheNextCommand(t *testing.T) {
	m := alone(t)
	m.parkAll("kept1", "gone", "kept2")
	rig.Check(t, "end the turn", m.append(m.ctx, turnRecord(m.Queue, 1)))
	m.parkAll("kept3")
	m.expect("kept1", "gone", "kept2", "kept3")
	m.purge(isKept)
	m.expect("kept1", "kept2", "kept3")
	if all, streams := m.onDisk(); strings.Contains(all, "gone") || streams != 1 {
		t.Errorf("%d streams hold %q", streams, all)
	}
}

func TestARetentionPolicyAndStrayMessagesChangeNothing(t *testing.T) {
	m := alone(t)
	policy := rabbithole.Policy{Pattern: "parked", ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"max-length-bytes": 1, "max-age": "1s"}}
	rig.Check(t, "set a policy", rig.Done(m.vhost.Management.PutPolicy(m.vhost.Name, "catch-all", policy)))
	large := strings.Repeat("x", 2<<20)
	m.parkAll("first", large)
	stray := newRecord(kindMessage, wire.Message{Body: []byte("stray")})
	message := stray.encode()
	message.RoutingKey = StreamName(m.Queue, 0)
	rig.Check(t, "publish past the exchange", m.Publisher.PublishAndWait(m.ctx, amqp.DefaultExchange, message))
	m.parkAll("last")
	m.expect("first", large, "last")
}

func TestPropertiesOfAnySizeComeBackAsTheyWere(t *testing.T) {
	m := alone(t)
	properties := wire.Properties{wire.UserID: []byte("other"), wire.Headers: wire.Table{}.Append("large", wire.Bytes(bytes.Repeat([]byte{0xff}, 130_000)))}
	want := wire.Message{RoutingKey: "\xff", Properties: properties.Append(nil), Body: []byte("body")}
	rig.Check(t, "park", m.Park(m.ctx, &want))
	r, err := m.Read(m.ctx, m.connect())
	rig.Check(t, "list", err)
	_, got, err := r.Next(m.ctx)
	if err != nil || got == nil || fmt.Sprint(*got) != fmt.Sprint(want) {
		t.Errorf("the message changed: %v", err)
	}
}
