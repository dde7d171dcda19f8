package controllog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMain(m *testing.M) { rig.Main(m) }

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	t.Cleanup(cancel)
	return ctx
}

func open(t *testing.T, dialer *rabbit.Dialer, vhost *rig.VHost, member string) *Log {
	l := New(Options{Dialer: dialer, VHost: vhost.Name, Member: member, Changed: func(*layout.State) {}, Logger: slog.New(slog.DiscardHandler)})
	l.Start()
	t.Cleanup(l.Close)
	return l
}

func ready(t *testing.T, vhost *rig.VHost, member string) *Log {
	l := open(t, vhost.Dialer(), vhost, member)
	rig.Check(t, "read the log", l.Ready(patient(t)))
	return l
}

func note(key string) layout.Record {
	return layout.Note{Key: key, Value: []byte("x")}
}

func proposal(id string) layout.Record {
	generation := routing.Generation{ID: id, Backend: routing.Classic, Shards: 1, Key: routing.ByRoutingKey(), Prefetch: 1, Base: routing.Stem("orders") + id}
	return layout.Propose{Proposal: &layout.Proposal{
		Queue: "orders", Spec: layout.Spec{Kind: routing.KindQueue, Order: routing.OrderKey, Generation: generation},
	}}
}

func TestConcurrentAppendersAgree(t *testing.T) {
	const members, notes = 4, layout.SnapshotRecords / 2
	vhost, ctx := rig.Shared(t).NewVHost(t), patient(t)
	var logs []*Log
	var appending sync.WaitGroup
	var winners atomic.Int32
	for i := range members {
		l := open(t, vhost.Dialer(), vhost, fmt.Sprint("m", i))
		logs = append(logs, l)
		appending.Go(func() {
			if err := l.Append(ctx, proposal(fmt.Sprint("g", i))); err == nil {
				winners.Add(1)
			} else if !errors.Is(err, layout.ErrBusy) {
				t.Errorf("a rival was told %v", err)
			}
			for n := range notes {
				if err := l.Append(ctx, note(fmt.Sprint(i, "/", n))); err != nil {
					t.Errorf("append: %v", err)
				}
			}
		})
	}
	appending.Wait()
	latecomer := ready(t, vhost, "late").State()
	if winners.Load() != 1 || len(latecomer.Notes) != members*notes || len(latecomer.Secret) != secretSize {
		t.Errorf("%d rivals won, and the log has %d notes and a secret of %d bytes", winners.Load(), len(latecomer.Notes), len(latecomer.Secret))
	}
	for i, l := range logs {
		if rig.Check(t, "sync", l.Sync(ctx)); !reflect.DeepEqual(l.State(), latecomer) {
			t.Errorf("member %d has another state than a latecomer", i)
		}
	}
}

// restart appends what a sidecar does in one life.
func restart(ctx context.Context, l *Log, n int64) error {
	writer := fmt.Sprintf("shop-7d9f8c6b5-%08d.1", n)
	return errors.Join(
		l.Append(ctx, layout.Peer{Address: fmt.Sprintf("10.%d.%d.%d:7946", n>>16, n>>8&255, n&255)}),
		l.Append(ctx, layout.Register{Writer: writer}),
		l.Append(ctx, layout.Gone{Writers: []string{writer}}))
}

func TestALongHistoryStaysCheap(t *testing.T) {
	restarts, long := int64(2000), rig.Long()
	if long {
		restarts = 100_000
	}
	vhost := rig.Shared(t).NewVHost(t)
	l := ready(t, vhost, "first")
	rig.Check(t, "append", l.Append(t.Context(), note("oldest")))
	var next atomic.Int64
	var restarting sync.WaitGroup
	for range 32 {
		restarting.Go(func() {
			for n := next.Add(1); n <= restarts; n = next.Add(1) {
				if err := restart(t.Context(), l, n); err != nil {
					t.Errorf("restart %d: %v", n, err)
					return
				}
			}
		})
	}
	restarting.Wait()

	var read atomic.Int64
	dialer := vhost.Dialer()
	dialer.Endpoints[0].Address = watchedRelay(t, vhost.Broker.Address, counter{&read})
	latecomer := open(t, dialer, vhost, "late")
	rig.Check(t, "read the log", latecomer.Ready(patient(t)))
	if state := latecomer.State(); !reflect.DeepEqual(state, l.State()) || state.Notes["oldest"] == nil || len(state.Writers) > 0 {
		t.Errorf("a latecomer has %+v", state)
	}
	const recordWithFraming = 400
	if limit := int64(tailRecords * recordWithFraming); read.Load() > limit {
		t.Errorf("starting read %d bytes, want at most %d", read.Load(), limit)
	}
	if long {
		rig.Eventually(t, "retention bounds the log", func() bool { return storedBytes(t, vhost) <= int(logStream.RetainedBytes+logStream.SegmentBytes) })
		rig.Check(t, "read the log without its start", open(t, vhost.Dialer(), vhost, "last").Ready(patient(t)))
	}
}

func storedBytes(t *testing.T, vhost *rig.VHost) (size int) {
	connection, err := vhost.Dialer().Connect(patient(t), vhost.Name, "test")
	rig.Check(t, "connect", err)
	defer connection.Shutdown()
	last, err := amqpstream.Last(patient(t), connection, Name)
	rig.Check(t, "find the end", err)
	_, err = foldFrom(patient(t), connection, 0, last.Offset, func(run []layout.Entry, _ func(string, error)) (*layout.Fold, bool) {
		for _, entry := range run {
			size += len(entry.Data)
		}
		return nil, true
	})
	rig.Check(t, "read", err)
	return size
}

// watchedRelay shows the watcher what the broker sends, before the client gets it.
func watchedRelay(t *testing.T, target string, watcher io.Writer) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", target)
			if err != nil {
				_ = client.Close()
				continue
			}
			go func() { _, _ = io.Copy(server, client); _ = server.Close() }()
			go func() { _, _ = io.Copy(io.MultiWriter(watcher, client), server); _ = client.Close() }()
		}
	}()
	return listener.Addr().String()
}

type counter struct{ total *atomic.Int64 }

func (c counter) Write(data []byte) (int, error) {
	c.total.Add(int64(len(data)))
	return len(data), nil
}

func TestReconnectingCatchesUpAndReplacesTheWriter(t *testing.T) {
	vhost, ctx := rig.Shared(t).NewVHost(t), patient(t)
	relay, dialer := rig.NewRelay(t, vhost.Broker.Address), vhost.Dialer()
	dialer.Endpoints[0].Address = relay.Addr()
	cut, other := open(t, dialer, vhost, "cut"), ready(t, vhost, "other")
	rig.Check(t, "register", cut.Register(ctx))
	before := cut.Writer()

	relay.Refuse()
	rig.Eventually(t, "the right to publish ends", func() bool { return !cut.MayPublish() && cut.Health() != nil })
	rig.Check(t, "append", other.Append(ctx, note("missed")))
	appended := make(chan error)
	go func() { appended <- cut.Append(ctx, note("held")) }()
	relay.Heal()
	rig.Check(t, "append across the outage", <-appended)
	rig.Check(t, "register again", cut.Register(ctx))
	if state := cut.State(); len(state.Notes) != 2 || cut.Writer() == before || !slices.Equal(state.Writers, []string{cut.Writer()}) {
		t.Errorf("as %q, after %q, the state is %+v", cut.Writer(), before, state)
	}
}

// lossy keeps the broker's answers back while it is armed, and then loses them with their connection.
type lossy struct {
	armed atomic.Bool
	lose  chan struct{}
}

func (l *lossy) Write(data []byte) (int, error) {
	if !l.armed.Load() {
		return len(data), nil
	}
	<-l.lose
	return 0, net.ErrClosed
}

func TestALostConfirmRevivesNoProposal(t *testing.T) {
	vhost, ctx := rig.Shared(t).NewVHost(t), patient(t)
	link, dialer := &lossy{lose: make(chan struct{})}, vhost.Dialer()
	dialer.Endpoints[0].Address = watchedRelay(t, vhost.Broker.Address, link)
	other, author := ready(t, vhost, "other"), open(t, dialer, vhost, "author")
	rig.Check(t, "append", author.Append(ctx, note("first")))

	link.armed.Store(true)
	proposed := make(chan error, 1)
	go func() { proposed <- author.Append(ctx, proposal("a")) }()
	rig.Eventually(t, "the proposal is stored", func() bool { return other.State().Proposal("a") != nil })
	rig.Check(t, "abandon", other.Append(ctx, layout.Abandon{Generation: "a"}))
	rig.Check(t, "sweep", other.Append(ctx, layout.Swept{Generation: "a"}))
	link.armed.Store(false)
	close(link.lose)

	rig.Check(t, "propose", <-proposed)
	if err := author.Append(ctx, layout.Open{Generation: "a"}); !errors.Is(err, layout.ErrStale) {
		t.Errorf("opening shards that were swept: %v", err)
	}
}

func TestARecordFromANewerReleaseStopsTheLog(t *testing.T) {
	vhost, ctx := rig.Shared(t).NewVHost(t), patient(t)
	l, channel := ready(t, vhost, "old"), rig.Channel(t, vhost.Dial(t))
	rig.Check(t, "register", l.Register(ctx))
	publish := func(exchange, body string) {
		rig.Check(t, "publish", channel.Publish(exchange, Name, false, false, amqp.Publishing{Body: []byte(body)}))
	}
	publish(Name, `no record`)
	publish(Name, `{"v":99,"type":"hint","optional":true}`)
	publish("", `{"v":99,"type":"not through the exchange"}`)
	publish(Name, `{"v":1,"type":"note","key":"before","value":"eA=="}`)
	rig.Eventually(t, "what may be skipped is", func() bool { return l.State().Notes["before"] != nil })
	rig.Check(t, "health", l.Health())

	publish(Name, `{"v":99,"type":"note","key":"newer","value":"eA=="}`)
	publish(Name, `{"v":1,"type":"note","key":"after","value":"eA=="}`)
	rig.Eventually(t, "the log stops", func() bool { return errors.Is(l.Health(), layout.ErrNewer) })
	if err := l.Append(ctx, note("own")); !errors.Is(err, layout.ErrNewer) || l.MayPublish() {
		t.Errorf("an append gave %v, and MayPublish is %v", err, l.MayPublish())
	}
	latecomer := open(t, vhost.Dialer(), vhost, "late")
	if err := latecomer.Ready(ctx); !errors.Is(err, layout.ErrNewer) || len(latecomer.State().Notes) > 1 || len(l.State().Notes) > 1 {
		t.Errorf("a latecomer got %v and the notes %v", err, latecomer.State().Notes)
	}
}

const shortSilence = 100 * time.Millisecond

// slowStart makes the first record late.
type slowStart struct{ once sync.Once }

func (s *slowStart) Write(data []byte) (int, error) {
	if bytes.Contains(data, []byte("x-stream-offset")) {
		s.once.Do(func() { <-time.After(5 * shortSilence) })
	}
	return len(data), nil
}

// underAlarm opens a log that believes its appends to be blocked.
func underAlarm(t *testing.T, dialer *rabbit.Dialer, vhost *rig.VHost, changed func(*layout.State)) *Log {
	l := New(Options{Dialer: dialer, VHost: vhost.Name, Member: "alarmed", Changed: changed, Logger: slog.New(slog.DiscardHandler)})
	l.silence = shortSilence
	l.appender.blocked.Store(true)
	l.Start()
	t.Cleanup(l.Close)
	rig.Check(t, "read the log", l.Ready(patient(t)))
	return l
}

func TestASlowLogIsNotTakenForEmpty(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	rig.Check(t, "append", ready(t, vhost, "first").Append(patient(t), note("n")))
	dialer := vhost.Dialer()
	dialer.Endpoints[0].Address = watchedRelay(t, vhost.Broker.Address, &slowStart{})
	l := underAlarm(t, dialer, vhost, func(state *layout.State) {
		if len(state.Notes) == 0 {
			t.Error("a state from before the note was shown")
		}
	})
	if len(l.State().Notes) == 0 {
		t.Error("the log is ready without its note")
	}
}

func TestAnEmptyLogServesDuringAnAlarm(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	l := underAlarm(t, vhost.Dialer(), vhost, func(*layout.State) {})
	rig.Check(t, "sync", l.Sync(patient(t)))
	l.appender.blocked.Store(false)
	rig.Eventually(t, "the log gets its secret", func() bool { return len(l.State().Secret) > 0 })
	rig.Check(t, "register", l.Register(patient(t)))
}

func TestARecordIsSentOnlyWhileItHolds(t *testing.T) {
	s := newSite(t)
	for key, want := range map[string]error{"true": nil, "outdated": layout.ErrStale} {
		err := s.first.Append(t.Context(), While{layout.Note{Key: key, Value: []byte{1}}, func() bool { return want == nil }})
		rig.Check(t, "catch up", s.first.Sync(t.Context()))
		if stored := s.first.State().Notes[key] != nil; !errors.Is(err, want) || stored != (want == nil) {
			t.Errorf("the %s record is stored: %t, with %v", key, stored, err)
		}
	}
}
