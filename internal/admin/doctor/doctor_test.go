package doctor

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	orders = `[{queue: ^orders$, key: "header:key", shards: 2, backend: %s}]`
	events = `[{exchange: ^events$, shards: 2}]`
)

// patient is a vhost and the policies for it.
type patient struct {
	*rig.VHost
	t        *testing.T
	policies string
}

func newPatient(t *testing.T, policies string, args ...any) *patient {
	t.Parallel()
	return &patient{rig.Shared(t).NewVHost(t), t, fmt.Sprintf(policies, args...)}
}

// examine takes flags that replace the usual ones; an empty value removes one.
func (p *patient) examine(flags ...string) *Report {
	p.t.Helper()
	usual := []string{"--management", p.Broker.ManagementURL, "--stream-port", strconv.Itoa(p.StreamPort()), "--policies", p.policies}
	if !slices.Contains(flags, "--broker") {
		usual = append(usual, "--broker", p.URL())
	}
	cfg, err := config.FromArgs(append(usual, flags...)...)
	rig.Check(p.t, "settings", err)
	return Examine(p.t.Context(), cfg)
}

func (p *patient) sidecar(account string) *rig.Sidecar {
	return rig.StartSidecar(p.t, p.VHost, rig.SidecarOptions{
		Policies: p.policies, Settings: map[string]any{"management": p.Broker.ManagementURL, "broker": account},
	})
}

// shardOrders has an app declare the queue through a sidecar.
func (p *patient) shardOrders(arguments amqp.Table) *rig.Sidecar {
	sidecar := p.sidecar(p.URL())
	rig.DeclareQueue(p.t, sidecar.Dial(p.t), "orders", arguments)
	return sidecar
}

func (p *patient) setPolicy(name, pattern, applyTo string, definition map[string]any) {
	policy := rabbithole.Policy{Pattern: pattern, ApplyTo: applyTo, Definition: definition}
	rig.Check(p.t, "set a policy", rig.Done(p.Management.PutPolicy(p.Name, name, policy)))
}

func (p *patient) declareExchange(connection *amqp.Connection, name, kind string) {
	rig.Check(p.t, "declare", rig.Channel(p.t, connection).ExchangeDeclare(name, kind, true, false, false, false, nil))
}

func (p *patient) managementAsAdmin() string {
	return strings.Replace(p.Broker.ManagementURL, "://", "://"+url.UserPassword(p.Broker.Admin.Name, p.Broker.Admin.Password).String()+"@", 1)
}

// applyGrant does what the rabbitmqctl command in a fix would, as a shell reads it.
func (p *patient) applyGrant(fix string) {
	_, arguments, _ := strings.Cut(fix, "rabbitmqctl set_permissions -p ")
	output, err := exec.Command("sh", "-c", `printf '%s\n' `+arguments).Output()
	rig.Check(p.t, "read "+fix, err)
	words := strings.Split(string(output), "\n")
	if words[0] != p.Name {
		p.t.Fatalf("the fix is for another vhost: %s", fix)
	}
	p.Grant(p.t, rig.User{Name: words[1]}, words[2], words[3], words[4])
}

// matches wants one finding for each text, in order, and no more.
func matches(report *Report, texts ...string) bool {
	return slices.EqualFunc(report.Findings, texts, func(f Finding, text string) bool {
		head, rest, _ := strings.Cut(text, ": ")
		return head == string(f.Severity)+" "+f.Code && strings.Contains(f.Problem+" "+f.Fix, rest)
	})
}

func expect(t *testing.T, report *Report, texts ...string) {
	t.Helper()
	if !matches(report, texts...) {
		t.Fatalf("got %+v\nwant %q", report.Findings, texts)
	}
}

func TestAHealthyQueueHasNoFindings(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			p := newPatient(t, orders, backend)
			// The queue has the same TTL and expiry, and sidecars withstand the rest.
			p.setPolicy("all", ".*", "queues", map[string]any{"message-ttl": 600_000, "expires": 600_000})
			rig.Check(t, "set an operator policy", rig.Done(p.Management.PutOperatorPolicy(p.Name, "limits", rabbithole.OperatorPolicy{
				Pattern: ownPattern, ApplyTo: "quorum_queues", Definition: map[string]any{"delivery-limit": 3, "max-length": 100},
			})))
			rig.DeclareQueue(t, p.Dial(t), "orders", nil)
			expect(t, p.examine())
			p.shardOrders(nil)
			expect(t, p.examine())
		})
	}
}

func TestItCreatesNothing(t *testing.T) {
	p := newPatient(t, `[{queue: ^orders$, key: "header:key", backend: stream}, {exchange: ^events$}]`)
	before, err := p.Management.ListExchangesIn(p.Name)
	rig.Check(t, "list", err)
	expect(t, p.examine(), "warning policy-unused: policy 1", "warning policy-unused: policy 2")
	after, err := p.Management.ListExchangesIn(p.Name)
	rig.Check(t, "list", err)
	queues, err := p.Management.ListQueuesIn(p.Name)
	if err != nil || len(queues) > 0 || len(after) != len(before) {
		t.Errorf("queues %v, exchanges %v, error %v", queues, after, err)
	}
}

func TestWaysIn(t *testing.T) {
	p := newPatient(t, orders, "stream")
	rig.DeclareQueue(t, p.Dial(t), "orders", nil)
	closed := rig.FreeAddress(t)
	expect(t, p.examine("--broker", p.URLAt(closed)), "fault broker-unreachable: "+closed)
	expect(t, p.examine("--broker", p.URLAt(closed), "--broker", p.URL()), "warning broker-unreachable: "+closed)
	refused := p.examine("--broker", p.URLAs(rig.User{Name: "nobody", Password: "hunter2"}))
	if expect(t, refused, `fault login-refused: "nobody"`); strings.Contains(fmt.Sprint(refused), "hunter2") {
		t.Errorf("the password shows: %v", refused)
	}
	expect(t, p.examine("--broker", p.URL()+"-missing"), "fault vhost-refused: %2F")
	expect(t, p.examine("--management", "off"), "warning no-management", "fault settings-unknown")
	expect(t, p.examine("--management", "http://"+closed), "fault management-unusable: enable rabbitmq_management", "fault settings-unknown")
	untagged := p.NewUser(t, ".*", ".*", ".*")
	rig.Check(t, "remove the tags", rig.Done(p.Management.PutUser(untagged.Name, rabbithole.UserSettings{Password: untagged.Password})))
	expect(t, p.examine("--broker", p.URLAs(untagged)), "fault management-unusable: Not management user", "fault settings-unknown")
	expect(t, p.examine("--stream-port", strconv.Itoa(rig.FreePort(t))), "fault stream-unreachable: enable rabbitmq_stream")
	expect(t, p.examine("--stream-addresses", fmt.Sprintf("%s,127.0.0.1:%d", closed, p.StreamPort())), "warning stream-unreachable: "+closed)
}

func TestALeaderThatNoAddressLeadsToIsAFault(t *testing.T) {
	closed := rig.FreeAddress(t)
	cfg, err := config.FromArgs("--broker", "amqp://"+closed, "--management", "off")
	rig.Check(t, "settings", err)
	v := &visit{cfg: cfg, report: &Report{}}
	v.checkAdvertised(t.Context(), []string{closed}, nil)
	expect(t, v.report, "fault stream-host-unreachable: "+closed)
}

func TestPoliciesThatShardNothing(t *testing.T) {
	p := newPatient(t, `[{exchange: ^orders$}, {queue: ^lonely$, order: none}]`)
	rig.DeclareQueue(t, p.Dial(t), "orders", nil)
	rig.DeclareQueue(t, p.Dial(t), "lonely", amqp.Table{"x-single-active-consumer": true})
	expect(t, p.examine(), "warning not-sharded: single active consumer", `warning policy-unused: misses "orders" because it is for exchanges, not queues`)
}

func TestThePrintedGrantIsAllThatASidecarNeeds(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			p := newPatient(t, orders, backend)
			direct := p.Dial(t)
			p.declareExchange(direct, "dead", "fanout")
			rig.DeclareQueue(t, direct, "orders", amqp.Table{"x-dead-letter-exchange": "dead"})
			var history traffic.History
			history.NewPublisher(t, direct, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 20)

			account := p.NewUser(t, "", "^it's$", "")
			asAdmin := []string{"--broker", p.URLAs(account), "--management", p.managementAsAdmin()}
			expect(t, p.examine(asAdmin...), "fault control-log", `fault sidecar-grant: '^it'\''s$|`)
			report := p.examine("--broker", p.URLAs(account))
			expect(t, report, "fault control-log", "note limited-view", `fault sidecar-grant: write "orders", read "orders", write "dead"`)
			p.applyGrant(report.Findings[2].Fix)
			expect(t, p.examine(asAdmin...))

			sidecar := p.sidecar(p.URLAs(account))
			app := sidecar.Dial(t)
			history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
			history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 20)
			history.AwaitAll(t)
			history.Check(t)

			rig.Check(t, "close", app.Close())
			history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: "orders"}).Publish(t, 20)
			rig.CLI(t, "unshard", "orders", "--config", sidecar.ConfigFile)
			history.Consume(t, direct, traffic.ConsumerOptions{Queue: "orders"})
			history.AwaitAll(t)
		})
	}
}

func TestTheGrantKeepsTheDeadLetterExchangeOfThePresentShards(t *testing.T) {
	p := newPatient(t, orders, "classic")
	p.setPolicy("dead", "^orders$", "queues", map[string]any{"dead-letter-exchange": "old-dlx"})
	p.shardOrders(nil).Kill()
	p.setPolicy("dead", "^orders$", "queues", map[string]any{"dead-letter-exchange": "new-dlx"})
	account := p.NewUser(t, ownPattern, ownPattern, ownPattern)
	rig.Eventually(t, "a grant for both exchanges", func() bool {
		return slices.ContainsFunc(p.examine("--broker", p.URLAs(account)).Findings, func(f Finding) bool {
			return f.Code == "sidecar-grant" && strings.Contains(f.Fix, "^old-dlx$") && strings.Contains(f.Fix, "^new-dlx$")
		})
	})
}

func TestOnlyOurOwnPolicyCanBeAtOddsWithALayout(t *testing.T) {
	p := newPatient(t, orders, "classic")
	p.shardOrders(nil)
	p.policies = fmt.Sprintf(orders, "quorum")
	p.setPolicy("dead", "^orders$", "queues", map[string]any{"dead-letter-exchange": "dead"})
	expect(t, p.examine(), "warning policy-differs: backend quorum")
}

func TestSettingsThatCannotBeRead(t *testing.T) {
	p := newPatient(t, orders, "classic")
	expect(t, p.examine("--management", "off"), "warning no-management", "fault settings-unknown: `arguments`")
	p.shardOrders(nil)
	expect(t, p.examine("--management", "off"), "warning no-management")
	p.policies = `[{queue: ^orders.*, key: "header:key", shards: 2}, {queue: ^jobs$, order: none, arguments: {}}]`
	expect(t, p.examine("--management", "off"), "warning no-management", "warning settings-unknown: policy 1")
}

func TestTheForecastOfARefusalComesTrue(t *testing.T) {
	t.Parallel()
	for _, key := range []string{"expires", "message-ttl"} {
		t.Run(key, func(t *testing.T) {
			p := newPatient(t, orders, "classic")
			rig.DeclareQueue(t, p.Dial(t), "orders", nil)
			app := p.sidecar(p.URL()).Dial(t)
			set := func(pattern string, limit int) { p.setPolicy("harm", pattern, "queues", map[string]any{key: limit}) }
			p.setPolicy("own", "^orders$", "queues", map[string]any{key: 600_000})

			set(ownPattern, 599_999)
			expect(t, p.examine(), "fault harmful-policy: refuse its first use")
			if _, err := rig.Channel(t, app).QueueDeclare("orders", true, false, false, false, nil); err == nil || !strings.Contains(err.Error(), key) {
				t.Fatalf("the declare ended with %v", err)
			}
			set(ownPattern, 600_000)
			expect(t, p.examine())
			rig.DeclareQueue(t, app, "orders", nil)

			set(ownPattern, 599_999)
			expect(t, p.examine(), "fault harmful-policy: "+key+" to 599999 on each shard")
			set(excludingOurs(ownPattern, routing.DeadQueue), 599_999)
			expect(t, p.examine())
		})
	}
}

func TestPoliciesThatDeserveAWarning(t *testing.T) {
	t.Parallel()
	smallSegments := map[string]any{"max-age": "1h", "stream-max-segment-size-bytes": 1000}
	for _, c := range []struct {
		backend, pattern string
		definition       map[string]any
		want             []string
	}{
		{"classic", ".*", map[string]any{"max-age": "1h"}, nil},
		{"classic", ".*", smallSegments, []string{"warning harmful-policy: backup", "warning harmful-policy: parked"}},
		{"quorum", ".*", map[string]any{"max-length": 10}, []string{"warning harmful-policy: on the queue " + routing.DeadQueue}},
		{"stream", "orders.", map[string]any{"max-age": "1h"}, []string{"warning harmful-policy: on each partition"}},
	} {
		t.Run(c.backend, func(t *testing.T) {
			p := newPatient(t, orders, c.backend)
			rig.DeclareQueue(t, p.Dial(t), "orders", amqp.Table{"x-dead-letter-exchange": "dead"})
			p.setPolicy("harm", c.pattern, "all", c.definition)
			expect(t, p.examine(), c.want...)
			p.setPolicy("harm", excludingOurs(c.pattern, routing.DeadQueue), "all", c.definition)
			expect(t, p.examine())
		})
	}
}

func TestALimitOnAnInternalInlet(t *testing.T) {
	p := newPatient(t, events)
	p.declareExchange(p.sidecar(p.URL()).Dial(t), "events", "topic")
	p.setPolicy("harm", ownPattern, "queues", map[string]any{"max-length": 10})
	expect(t, p.examine(), "fault harmful-policy: on the inlet")
}

func TestOtherBindings(t *testing.T) {
	t.Parallel()
	for kind, want := range map[string][]string{"x-modulus-hash": {`fault other-binding: queue "audit"`}, "fanout": nil} {
		t.Run(kind, func(t *testing.T) {
			p := newPatient(t, events)
			app := p.sidecar(p.URL()).Dial(t)
			p.declareExchange(app, "events", kind)
			expect(t, p.examine())
			rig.DeclareQueue(t, app, "audit", nil)
			rig.Check(t, "bind", rig.Channel(t, app).QueueBind("audit", "", "events", false, nil))
			expect(t, p.examine(), want...)
		})
	}
}

func TestShardsThatBelongToNoLayout(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"classic", "stream"} {
		t.Run(backend, func(t *testing.T) {
			p := newPatient(t, orders, backend)
			sidecar := p.shardOrders(nil)
			var history traffic.History
			history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: "orders"}).Publish(t, 20)
			expect(t, p.examine())
			sidecar.Kill()
			for _, name := range []string{controllog.Name, controllog.BackupName} {
				_, err := rig.Channel(t, p.Dial(t)).QueueDelete(name, false, false, false)
				rig.Check(t, "delete "+name, err)
			}
			// A stream's count lags behind.
			rig.Eventually(t, "the shards are found", func() bool { return matches(p.examine(), "warning orphan-shards: declare or consume") })
			p.policies = "[]"
			expect(t, p.examine(), "fault orphan-shards: "+routing.Stem("orders"))
		})
	}
}

func TestABrokerWithoutStreams(t *testing.T) {
	for _, c := range []struct {
		product, version string
		want             []string
	}{
		{"RabbitMQ", "3.8.34", []string{"fault no-streams: 3.8.34"}},
		{"RabbitMQ", "3.13.7", nil},
		{"Other", "9.0", []string{"warning no-streams: cannot tell"}},
	} {
		v := &visit{report: &Report{}}
		v.checkRelease(c.product, c.version)
		expect(t, v.report, c.want...)
	}

	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `[{"name": "quorum_queue", "state": "enabled"}, {"name": "stream_queue", "state": "disabled"}]`)
	}))
	defer api.Close()
	cfg, err := config.FromArgs("--broker", "amqp://"+rig.FreeAddress(t), "--management", api.URL)
	rig.Check(t, "settings", err)
	v := &visit{report: &Report{}, api: management.New(cfg), administrator: true}
	rig.Check(t, "check", v.checkStreamFlag(t.Context()))
	expect(t, v.report, "fault no-streams: enable_feature_flag")
}

func TestAppsThatBypassTheSidecar(t *testing.T) {
	p := newPatient(t, orders, "classic")
	sidecar := p.shardOrders(nil)
	var history traffic.History
	history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
	history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: "orders"}).Start(t, 20)
	producer, worker := p.NewUser(t, ".*", ".*", ".*"), p.NewUser(t, ".*", ".*", ".*")
	history.NewPublisher(t, rig.Dial(t, p.URLAs(producer)), traffic.PublisherOptions{Queue: "orders"}).Start(t, 20)
	var report *Report
	defer func() {
		if t.Failed() {
			t.Log(report)
		}
	}()
	await := func(texts ...string) {
		rig.Eventually(t, "the statistics show the apps", func() bool {
			report = p.examine()
			return matches(report, texts...)
		})
		for _, finding := range report.Findings {
			if strings.Count(finding.Problem, "user ") != 1 {
				t.Errorf("a sidecar or its app is blamed too: %s", finding.Problem)
			}
		}
	}
	direct := rig.Dial(t, p.URLAs(worker))
	_, err := rig.Channel(t, direct).Consume(sidecar.Shards(t, "orders")[0].Name, "", false, false, false, false, nil)
	rig.Check(t, "consume a shard", err)
	await("fault consumer-bypass: "+worker.Name, "warning publisher-bypass: "+producer.Name)
	rig.Check(t, "close", direct.Close())

	history.Consume(t, rig.Dial(t, p.URLAs(worker)), traffic.ConsumerOptions{Queue: "orders"})
	await("warning direct-consumers: " + worker.Name)
}

func TestInletShareComesWithTheLineThatEndsIt(t *testing.T) {
	p := newPatient(t, orders, "stream")
	app := p.sidecar(p.URL()).Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	rig.Check(t, "bind", rig.Channel(t, app).QueueBind("orders", "#", "amq.topic", false, nil))
	var history traffic.History
	history.NewPublisher(t, app, traffic.PublisherOptions{Exchange: "amq.topic"}).Start(t, 20)
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Start(t, 60)
	quarter := regexp.MustCompile(`^[1-3]\d% of its messages`)
	rig.Eventually(t, "the statistics show a quarter in the inlet", func() bool {
		return slices.ContainsFunc(p.examine().Findings, func(f Finding) bool {
			return f.Code == "inlet-share" && quarter.MatchString(f.Problem) && strings.HasSuffix(f.Fix, `from: ["amq.topic"]`)
		})
	})
}

func TestWithoutStatisticsTheRestIsChecked(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	node := rig.StartNode(t, rig.Options{Config: "management_agent.disable_metrics_collector = true"})
	p := &patient{node.NewVHost(t), t, fmt.Sprintf(orders, "classic")}
	p.shardOrders(nil)
	expect(t, p.examine(), "note no-statistics: bypass")
	p.setPolicy("harm", `-\d$`, "queues", map[string]any{"expires": 600_000})
	expect(t, p.examine(), "fault harmful-policy: expires", "note no-statistics")
}

func TestOnABrokerWithThePluginAndAWrongAdvertisedPort(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	closed := rig.FreePort(t)
	node := rig.StartNode(t, rig.Options{Plugins: []string{"rabbitmq_sharding"}, Config: fmt.Sprintf("stream.advertised_port = %d", closed)})

	p := &patient{node.NewVHost(t), t, fmt.Sprintf(orders, "stream")}
	rig.DeclareQueue(t, p.Dial(t), "orders", nil)
	expect(t, p.examine(), fmt.Sprintf("warning stream-host-unreachable: :%d", closed))
	expect(t, p.examine("--stream-addresses", fmt.Sprintf("127.0.0.1:%d", node.StreamPort)))

	p = &patient{node.NewVHost(t), t, ""}
	p.setPolicy("plain", "^hot", "exchanges", map[string]any{"shards-per-node": 3})
	p.setPolicy("ahead", `^(?!warm-not)warm`, "exchanges", map[string]any{"shards-per-node": 2})
	for _, name := range []string{"hot", "warm: 1", "warm-not"} {
		p.declareExchange(p.Dial(t), name, "x-modulus-hash")
	}
	report := p.examine()
	if len(report.Findings) != 2 || report.Count(Note) != 2 {
		t.Errorf("want a note on each exchange: %+v", report.Findings)
	}
	p.policies = strings.TrimPrefix(report.PluginConfig, "policies:\n")
	cfg, err := config.FromArgs("--broker", p.URL(), "--policies", p.policies)
	rig.Check(t, report.PluginConfig, err)
	for name, want := range map[string]int{"hot": 3, "hotter": 3, "warm: 1": 2, "warm-not": 0} {
		if policy := cfg.Policies.Match(p.Name, "exchange", name); policy == nil && want > 0 || policy != nil && policy.Shards != want {
			t.Errorf("%s gets %+v, want %d shards, from\n%s", name, policy, want, report.PluginConfig)
		}
	}
	expect(t, p.examine())

	p.setPolicy("plain", "hot", "exchanges", map[string]any{"shards-per-node": 3})
	expect(t, p.examine(), "fault plugin-matches-ours: each shard's exchange", "fault plugin-matches-ours: parked")
}
