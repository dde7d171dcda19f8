package amqpconn

import (
	"errors"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestLiveness(t *testing.T) {
	const patience = 3 * time.Second
	for name, test := range map[string]struct {
		leased, fresh bool
		// second is what happens in each of ten seconds.
		second func(l *liveness, now time.Duration)
	}{
		"traffic both ways": {true, true, func(l *liveness, now time.Duration) { l.noteRead(now); l.noteWrite(now) }},
		"silence":           {true, false, func(l *liveness, now time.Duration) { l.noteWrite(now) }},
		"a pause":           {true, true, func(l *liveness, now time.Duration) { l.pause(); l.noteWrite(now) }},
		"blocked publisher": {false, true, func(l *liveness, now time.Duration) { l.noteRead(now) }},
		"frozen in a pause, then old data": {true, false, func(l *liveness, now time.Duration) {
			if l.pause(); now > 2*patience {
				l.resume(now)
				l.noteWrite(now)
				l.noteRead(now)
			}
		}},
	} {
		l := &liveness{patience: patience, leased: test.leased}
		for now := time.Second; now <= 10*time.Second; now += time.Second {
			test.second(l, now)
		}
		if l.fresh(10*time.Second) != test.fresh {
			t.Errorf("%s: fresh is %v", name, !test.fresh)
		}
	}
}

func TestRefusedLoginsCarryTheBrokersReason(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	dialer := vhost.Dialer()
	if _, err := Dial(t.Context(), dialer, Options{VHost: vhost.Name + "-missing"}); !wire.HasCode(err, wire.NotAllowed) {
		t.Errorf("missing vhost: %v", err)
	}
	dialer.Endpoints[0].Password = func() string { return "wrong" }
	if _, err := Dial(t.Context(), dialer, Options{VHost: vhost.Name}); !wire.HasCode(err, wire.AccessRefused) {
		t.Errorf("wrong password: %v", err)
	}
}

func TestChannelNumbersSurviveCrossedClosesAndReuse(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	conn, err := Dial(t.Context(), vhost.Dialer(), Options{VHost: vhost.Name})
	rig.Check(t, "dial", err)
	defer conn.Close()
	conn.mu.Lock()
	conn.tuned.ChannelMax = 1
	conn.mu.Unlock()
	for range 30 {
		channel, err := conn.Open(Handler{})
		rig.Check(t, "open", err)
		if _, err := conn.Open(Handler{}); err == nil {
			t.Fatal("a channel past channel_max was opened")
		}
		channel.Cast(&wire.QueueDeclare{Queue: "missing", Passive: true})
		if err := channel.Close(); !wire.HasCode(err, wire.NotFound) {
			t.Fatalf("closed with %v", err)
		}
	}
	channel, err := conn.Open(Handler{})
	rig.Check(t, "open", err)
	if err := channel.Call(&wire.BasicRecover{}, wire.BasicRecoverOKID); !wire.HasCode(err, wire.NotImplemented) || conn.Fresh() {
		t.Errorf("a connection error gave %v", err)
	}
}

func TestDeliveryTakesOneAllocation(t *testing.T) {
	m := &wire.Message{Exchange: "exchange", RoutingKey: "key"}
	deliver := wire.AppendDeliver(nil, 1, "tag", 1, false, m)
	header := wire.AppendContentHeader(nil, 1, wire.NoProperties, 100)
	body := wire.AppendContent(nil, 1, wire.NoProperties, make([]byte, 100), wire.MaxFrame)[len(header):]
	var size int
	ch := &Channel{handler: Handler{Deliver: func(_ uint64, _ bool, m wire.Message) { size = len(m.Body) }}}
	allocations := testing.AllocsPerRun(100, func() {
		rig.Check(t, "handle", errors.Join(ch.handleMethod(deliver), ch.handleContent(header), ch.handleContent(body)))
	})
	if allocations > 1 || size != 100 {
		t.Errorf("%v allocations for a body of %d bytes", allocations, size)
	}
	if err := ch.handleContent(body); !errors.Is(err, wire.ErrMalformed) {
		t.Errorf("a stray body frame gave %v", err)
	}
}
