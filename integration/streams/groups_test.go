package streams_test

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestEachGroupKeepsItsOwnPosition(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "shards: 3")
	o.publish(100)
	billing := o.anotherSidecar("group: billing")
	audit := o.consume(group("audit"))
	audit.expect(0, 100)
	audit.close()
	usual, byPolicy := o.consume(nil), consume(t, billing.Dial(t), "orders", 10, nil)
	o.publish(50)
	usual.expect(0, 150)
	byPolicy.expect(0, 150)
	rig.Eventually(t, "the positions are saved", func() bool {
		return maps.Equal(o.lags("show"), map[string]int{"": 0, "billing": 0, "audit": 50})
	})
	// The argument outranks the policy, and a start counts only for a new group.
	consume(t, billing.Dial(t), "orders", 10, amqp.Table{"x-shardproxy-group": "audit", "x-stream-offset": "first"}).expect(100, 150)
}

func TestEveryKindOfStart(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1")
	o.publish(20)
	// An AMQP timestamp has whole seconds.
	between := time.Now().Truncate(time.Second).Add(time.Second)
	time.Sleep(time.Until(between))
	o.publish(9)
	o.publish(1)
	offset := o.consume(from("first")).expect(0, 30)[12].Headers["x-stream-offset"]

	starts := []struct {
		place any
		first int
	}{{"first", 0}, {"last", 29}, {"next", 30}, {offset, 12}, {between, 20}, {"1h", 0}, {"0s", 30}}
	var consumers []*consumer
	for i, start := range starts {
		named := amqp.Table{"x-stream-offset": start.place, "x-shardproxy-group": strings.Repeat("g", i+1)}
		consumers = append(consumers, o.consume(from(start.place)), o.consume(named))
	}
	byPolicy := consume(t, o.anotherSidecar("group: fresh, start: next").Dial(t), "orders", 10, nil)
	// What is published as soon as the consume is answered is never missed.
	o.publish(5)
	for i, c := range consumers {
		c.expect(starts[i/2].first, 35)
	}
	byPolicy.expect(30, 35)
	o.consume(nil).expect(0, 35)
	if lags := o.lags("show"); len(lags) != len(starts)+2 {
		t.Errorf("consumers with positions of their own must leave no group: %v", lags)
	}
}

func TestNoGroupSkipsAMessageInALayoutChange(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "shards: 2, prefetch: 5, start: next")
	away := o.consume(amqp.Table{"x-shardproxy-group": "away", "x-stream-offset": "next"})
	away.close()
	usual, private := o.consume(nil), o.consume(from("next"))
	o.publish(100)
	reshard := rig.StartCommand(t, o.args("reshard", "orders", "--shards", "3")...)
	o.awaitGeneration(3)
	o.publish(100)

	usual.expect(0, 200)
	o.consume(group("late")).expect(0, 200)
	if reshard.Exited() {
		t.Fatalf("the change did not wait for a group:\n%s", reshard.Log())
	}
	o.consume(amqp.Table{"x-shardproxy-group": "away", "x-stream-offset": "next"}).expect(0, 200)
	if code := reshard.Wait(t); code != 0 {
		t.Fatalf("reshard exited with %d:\n%s", code, reshard.Log())
	}
	// Nothing waited for this one.
	private.expect(0, 200)
}

func TestAQueuesBacklogStaysWithItsConsumers(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := startOrders(t, rig.Shared(t).NewVHost(t), rig.SidecarOptions{Policies: policy("shards: 2, prefetch: 5, start: next")}, nil)
	refused := rig.Channel(t, o.sidecar.Dial(t))
	if _, err := refused.Consume("orders", "", false, false, false, false, group("audit")); err == nil || !strings.Contains(err.Error(), "stream") {
		t.Errorf("a group on a classic queue: %v", err)
	}
	o.publish(50)
	migrate := rig.StartCommand(t, o.args("migrate", "orders", "--to", "stream", "--shards", "3")...)
	o.awaitGeneration(3)
	o.publish(50)
	usual := o.consume(nil)
	audit := o.consume(group("audit"))
	usual.expect(0, 100)
	audit.expect(50, 100)
	if code := migrate.Wait(t); code != 0 {
		t.Fatalf("migrate exited with %d:\n%s", code, migrate.Log())
	}
}

func TestAnAbandonedGroupCanBeForgotten(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 2")
	o.consume(group("gone")).close()
	o.consume(group("last")).close()
	o.publish(20)
	reshard := rig.StartCommand(t, o.args("reshard", "orders", "--shards", "3")...)
	o.awaitStatus("the change names the group", func(q status.Queue) bool {
		return q.Change != nil && strings.Contains(strings.Join(q.Change.Blockers, " "), `"gone"`)
	})
	o.cli("offsets", "forget", "orders", "--group", "gone")
	for _, refused := range [][]string{{"forget", "--group", "last"}, {"reset", "--group", "last", "--to", "first"}, {"reset", "--group", "typo", "--to", "next"}} {
		if result := rig.TryCLI(t, o.args(slices.Concat([]string{"offsets"}, refused, []string{"orders"})...)...); result.Code != 1 {
			t.Errorf("%v: %+v", refused, result)
		}
	}
	o.lags("reset", "--group", "last", "--to", "next")
	if code := reshard.Wait(t); code != 0 {
		t.Fatalf("reshard exited with %d:\n%s", code, reshard.Log())
	}
	o.publish(5)
	if lags := o.lags("show"); !maps.Equal(lags, map[string]int{"last": 5}) {
		t.Errorf("the lags are %v", lags)
	}
}

func TestResetReplaysHistoryToLiveConsumers(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "shards: 3")
	usual, audit := o.consume(nil), o.consume(group("audit"))
	o.publish(40)
	between := time.Now().Add(time.Millisecond)
	usual.expect(0, 40)
	audit.expect(0, 40)
	time.Sleep(time.Until(between))
	o.publish(20)
	usual.expect(40, 60)
	audit.expect(40, 60)

	if lags := o.lags("reset", "--to", "first", "--dry-run"); lags[""] != 60 {
		t.Errorf("the dry run shows %v", lags)
	}
	o.lags("reset", "--group", "audit", "--to", between.Format(time.RFC3339Nano))
	if slices.ContainsFunc(audit.expect(40, 60), func(d amqp.Delivery) bool { return !d.Redelivered }) {
		t.Error("a replayed message is not flagged")
	}
	o.publish(10)
	usual.expect(60, 70)
	audit.expect(60, 70)
	o.lags("reset", "--to", "first")
	usual.expect(0, 70)

	audit.close()
	o.publish(10)
	o.lags("reset", "--group", "audit", "--to", "next")
	o.publish(10)
	o.consume(group("audit")).expect(80, 90)
}

func TestAReplayIsOnlyForTheGroupThatParked(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1, max_deliveries: 1")
	usual, audit := o.consume(nil), o.consume(group("audit"))
	o.publish(1)
	usual.expect(0, 1)
	rig.Check(t, "requeue", audit.next().Reject(true))
	o.awaitStatus("a parked message", func(q status.Queue) bool { return q.Parked == 1 })
	o.cli("dlq", "replay", "orders")
	o.publish(1)
	if replayed := audit.expect(0, 2)[0]; replayed.Headers["x-shardproxy-replay-for"] != nil {
		t.Errorf("the app sees %v", replayed.Headers)
	}
	usual.expect(1, 2)
}

func TestFiltersAreExact(t *testing.T) {
	t.Parallel()
	o := newOrders(t, `shards: 1, filter: "header:region"`)
	regions := []string{"eu", "us", "asia", ""}
	region := func(n int, p *amqp.Publishing) {
		if name := regions[n%4]; name != "" {
			p.Headers["region"] = name
		}
	}
	o.publish(40, region)
	for _, test := range []struct {
		arguments amqp.Table
		want      []int
	}{
		{amqp.Table{"x-stream-filter": "eu"}, []int{0}},
		{amqp.Table{"x-stream-filter": []any{"us", "asia"}, "x-stream-offset": "first"}, []int{1, 2}},
		{amqp.Table{"x-stream-filter": "eu", "x-stream-match-unfiltered": true}, []int{0, 3}},
		{nil, []int{0, 1, 2, 3}},
	} {
		for i, d := range o.consume(test.arguments).take(10 * len(test.want)) {
			if want := i/len(test.want)*4 + test.want[i%len(test.want)]; number(d) != want {
				t.Fatalf("%v: got %d, want %d", test.arguments, number(d), want)
			}
		}
	}
}

func TestAnAppThatDeclaresAStream(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost, arguments := rig.Shared(t).NewVHost(t), amqp.Table{"x-queue-type": "stream", "x-max-age": "2h"}
	direct := &orders{t: t, app: vhost.Dial(t)}
	rig.DeclareQueue(t, direct.app, "orders", arguments)
	direct.publish(20)
	o := startOrders(t, vhost, rig.SidecarOptions{Policies: policy("shards: 3")}, arguments)
	o.sent = direct.sent
	o.publish(20)
	o.awaitStatus("stream shards", func(q status.Queue) bool { return q.Generations[len(q.Generations)-1].Backend == "stream" })
	private := o.consume(from("first"))
	private.expect(0, 40)
	usual := o.consume(nil)
	if d := usual.expect(0, 40)[39]; d.Headers["x-stream-offset"] == nil {
		t.Errorf("a delivery has no offset: %v", d.Headers)
	}
	direct.sent = o.sent
	direct.publish(20)
	usual.expect(40, 60)
	private.expect(40, 60)
	partition, err := vhost.Management.GetQueue(vhost.Name, o.sidecar.Shards(t, "orders")[0].Name)
	if err != nil || partition.Arguments["x-max-age"] != "7200s" {
		t.Errorf("the app's retention did not reach the partitions: %+v, %v", partition, err)
	}
}

func TestAResetLeavesTheAdoptedBacklogToItsConsumers(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost, arguments := rig.Shared(t).NewVHost(t), amqp.Table{"x-queue-type": "stream"}
	direct := &orders{t: t, app: vhost.Dial(t)}
	rig.DeclareQueue(t, direct.app, "orders", arguments)
	direct.publish(20)
	o := startOrders(t, vhost, rig.SidecarOptions{Policies: policy("shards: 2")}, arguments)
	o.consume(nil)
	o.consume(group("audit"))
	rig.Check(t, "close", o.app.Close())
	// A live reader would save its own position over the reset's.
	o.sidecar.Stop(t)

	o.lags("reset", "--group", "audit", "--to", "next")
	if lags := o.lags("show"); !maps.Equal(lags, map[string]int{"": 20, "audit": 0}) {
		t.Errorf("after the other group's reset, the lags are %v", lags)
	}
	o.lags("reset", "--to", "next")
	if lags := o.lags("show"); lags[""] != 0 {
		t.Errorf("after the usual group's reset, the lags are %v", lags)
	}
}

func TestGroupsAreLimitedButCanComeAndGo(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1")
	for i := range layout.MaxGroups {
		o.consume(group(strconv.Itoa(i))).close()
	}
	admits := func(sidecar *rig.Sidecar) error {
		_, err := rig.Channel(t, sidecar.Dial(t)).Consume("orders", "", false, false, false, false, group("one more"))
		return err
	}
	if err := admits(o.anotherSidecar("shards: 1")); err == nil || !strings.Contains(err.Error(), "(406)") {
		t.Fatalf("a group past the limit: %v", err)
	}
	o.cli("offsets", "forget", "orders", "--group", "0")
	rig.Eventually(t, "the first sidecar has room again", func() bool { return admits(o.sidecar) == nil })
}
