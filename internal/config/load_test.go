package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "f.yaml")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// load takes a file's text, then variables and flags, and needs no broker.
func load(t *testing.T, file string, words ...string) (*Config, error) {
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	AddFlags(flags)
	must(t, flags.Parse(words))
	return Load(Sources{Flags: flags, Environ: append(flags.Args(), "SHARDPROXY_CONFIG="+writeFile(t, file)), Offline: true})
}

func loaded(t *testing.T, file string, words ...string) *Config {
	t.Helper()
	cfg, err := load(t, file, words...)
	must(t, err)
	return cfg
}

func sample(t testing.TB) string {
	text, err := os.ReadFile("testdata/sample.yaml")
	must(t, err)
	return string(text)
}

// withoutFunctions drops what never compares equal.
func withoutFunctions(cfg *Config) Config {
	for i := range cfg.Brokers {
		cfg.Brokers[i].Password = nil
	}
	for i := range cfg.Management {
		cfg.Management[i].Password = nil
	}
	cfg.BrokerTLS = nil
	return *cfg
}

func TestDefaults(t *testing.T) {
	equal(t, withoutFunctions(loaded(t, "name: a")), Config{
		Name: "a", Listen: "127.0.0.1:5672", Admin: "127.0.0.1:15680", AdminLogin: LoginRemote, StreamPort: 5552, Gossip: ":7946", Heartbeat: 2 * time.Second,
		HandoverTimeout: 10 * time.Second, Grace: 25 * time.Second, Memory: 96 << 20, MaxConnections: 10000, LogFormat: "text"})
	off := loaded(t, "admin: off\ngossip: false\nbroker: amqps://h\nstream_addresses: lb, [::1]:1")
	equal(t, []any{off.Admin, off.Gossip, off.StreamPort, off.StreamAddresses}, []any{"", GossipOff, 5551, []string{"lb:5551", "[::1]:1"}})
	if _, err := FromArgs(); err == nil {
		t.Error("no broker was needed")
	}
}

func TestSample(t *testing.T) {
	cfg := loaded(t, sample(t))
	equal(t, []any{len(cfg.Brokers), cfg.Join, cfg.Memory, cfg.Management[0].User, cfg.Management[0].Password()},
		[]any{2, []string{"shardproxy-gossip:7946"}, int64(64e6), "shardproxy", "secret"})
	key := cfg.Policies[1].Key
	equal(t, key.String(), "json:order.no,header:order-id")
	equal(t, cfg.Policies, routing.Policies{
		{Kind: routing.KindExchange, Pattern: regexp.MustCompile("^sharding_"), VHost: "/mirror", Priority: 1, Key: routing.ByRoutingKey(),
			Shards: 3, Weights: []int{2, 1, 1}, Order: routing.OrderKey},
		{Kind: routing.KindQueue, Pattern: regexp.MustCompile("^orders$"), Key: key, Shards: 16, Backend: routing.Stream, Order: routing.OrderStrict,
			MaxDeliveries: 5, Stream: routing.StreamSettings{MaxAge: 7 * 24 * time.Hour, MaxBytes: 20e9},
			Arguments: wire.Table{}.Append("x-dead-letter-exchange", wire.String("dead")).Append("x-message-ttl", wire.Long(60000))},
	})
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	want := withoutFunctions(loaded(t, sample(t)))
	for _, change := range [][2]string{
		{"\n", "\r\n"}, {"# Two", "\ufeff# Two"}, {"# Two", "---\n# Two"}, {"60000\n", "60000\n---\n"}, {"stream_port", "Stream-Port"},
		{"max_age", "maxAge"}, {"backend: stream", "backend: STREAM"}, {"[shardproxy-gossip]", "shardproxy-gossip"},
		{"[2, 1, 1]", "2, 1, 1"}, {"60000", `"60000"`}, {"shards: 16", "shards: '016'"}, {"7D", "P7D"}, {"20gb", "20 GB"},
		{"x-message-ttl", "X_Message_TTL"}, {"priority: 1", "<<: {priority: 1, vhost: other}"}, {"memory:", "grace:\nmemory:"},
	} {
		t.Run(change[1], func(t *testing.T) {
			equal(t, withoutFunctions(loaded(t, strings.ReplaceAll(sample(t), change[0], change[1]))), want)
		})
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	cfg := loaded(t, "name: file\ngrace: 1s\njoin: file\nqueue: a\norder: none\nshards: 2",
		"SHARDPROXY_NAME=variable", "SHARDPROXY_JOIN=variable", "SHARDPROXY_GRACE=", "SHARDPROXY_SHARDS=3", "--join=a,b:1", "--join=c")
	equal(t, []any{cfg.Name, cfg.Grace, cfg.Join, cfg.Policies[0].Shards}, []any{"variable", time.Second, []string{"a:7946", "b:1", "c:7946"}, 3})
}

func TestKubernetesServiceVariablesAreIgnored(t *testing.T) {
	cfg := loaded(t, "", "SHARDPROXY_STREAM_PORT=tcp://10.0.0.1:1", "SHARDPROXY_GOSSIP_PORT=udp://10.0.0.1:7946", "SHARDPROXY_PORT=tcp://10.0.0.1:1",
		"SHARDPROXY_SERVICE_HOST=10.0.0.1", "SHARDPROXY_ADMIN_SERVICE_PORT_HTTP=80", "SHARDPROXY_GOSSIP_PORT_7946_UDP_PROTO=udp")
	equal(t, cfg.StreamPort, 5552)
}

func TestBareNameIsExactInEverySource(t *testing.T) {
	for _, c := range []struct {
		file, word, want string
	}{
		{"order: none", "--queue=orders.eu", `^orders\.eu$`},
		{"", "SHARDPROXY_EXCHANGE=orders", `^orders$`},
		{"", "--exchange=^orders", `^orders`},
		{"exchange: orders", "", `^orders$`},
		{"policies: {exchange: orders}", "", `^orders$`},
		{"", "SHARDPROXY_POLICIES=[{exchange: orders}]", `^orders$`},
		{"exchange: " + AsPattern("orders"), "", `.*orders`},
		{"exchange: " + AsPattern("^orders"), "", `^orders`},
		{sample(t), "--exchange=first", `^first$`},
	} {
		equal(t, loaded(t, c.file, c.word).Policies[0].Pattern.String(), c.want)
	}
}

func TestANamedKeyIsStrictUnlessAnOrderIsGiven(t *testing.T) {
	for file, want := range map[string]string{
		"queue: a\nkey: header:k":             "strict false",
		"queue: a\nkey: header:k\norder:":     "strict false",
		"exchange: a\nkey: routing-key":       "strict false",
		"exchange: a":                         "key false",
		"queue: a\nkey: header:k\norder: key": "key true",
		"queue: a\norder: none":               "none true",
		"exchange: a\norder: Strict":          "strict true",
	} {
		p := loaded(t, file).Policies[0]
		equal(t, fmt.Sprint(p.Order, " ", p.OrderGiven), want)
	}
}

func TestBrokerURLs(t *testing.T) {
	for url, want := range map[string]string{
		"amqp://h":                          "h:5672 / guest guest;",
		"AMQPS://u:p%40%2F@[::1]/":          "[::1]:5671 / u p@/;",
		"amqp://u:p@h:1/mirror":             "h:1 mirror u p;",
		"amqp://u:p@h/%2Fmirror":            "h:5672 /mirror u p;",
		"amqp://u:p@h//mirror":              "h:5672 /mirror u p;",
		"amqp://u:p,q@a/%2f, amqp://v:w@b,": "a:5672 / u p,q;b:5672 / v w;",
	} {
		got := ""
		for _, e := range loaded(t, "", "--broker", url).Brokers {
			got += fmt.Sprintf("%s %s %s %s;", e.Address, e.VHost, e.User, e.Password())
		}
		equal(t, got, want)
	}
}

func TestWhereTheManagementAPIIsLookedFor(t *testing.T) {
	for file, want := range map[string]string{
		"broker: amqp://u:p@h:1/v":                                         "guessed http://h:15672 u p;",
		"broker: amqps://u:p@[::1]":                                        "guessed https://[::1]:15671 u p;",
		"broker: [amqp://u:p@a, amqp://u:p@a:1, amqp://v:w@b]":             "guessed http://a:15672 u p;http://b:15672 v w;",
		"broker: amqp://u:p@h\nmanagement:":                                "guessed http://h:15672 u p;",
		"broker: amqp://u:p@h\nmanagement_user: m\nmanagement_password: n": "guessed http://h:15672 m n;",
		"broker: amqp://u:p@h\nmanagement: https://m/rabbit/api/":          "https://m/rabbit u p;",
		"broker: amqp://h\nmanagement: off":                                "",
		"broker: amqp://h\nmanagement: ' OFF '":                            "",
		"broker: amqp://h\nmanagement: False":                              "",
	} {
		cfg, got := loaded(t, file), ""
		if cfg.ManagementGuessed {
			got = "guessed "
		}
		for _, api := range cfg.Management {
			got += fmt.Sprintf("%s %s %s;", api.URL, api.User, api.Password())
		}
		equal(t, got, want)
	}
}

func TestAdminPassword(t *testing.T) {
	equal(t, loaded(t, "admin_password: 007").AdminPassword(), "007")
	path := writeFile(t, "first\r\n")
	cfg := loaded(t, "admin_password: beaten", "--admin-password-file", path)
	equal(t, cfg.AdminPassword(), "first")
	must(t, os.WriteFile(path, []byte("second"), 0o600))
	equal(t, cfg.AdminPassword(), "second")
	if _, err := FromArgs("--broker=amqp://h", "--admin-password-file", writeFile(t, "\n")); err == nil {
		t.Error("an empty password was taken")
	}
}

func TestMistakesAreNamedAndShowNoPassword(t *testing.T) {
	bomb := "a: &a [x,x,x,x,x,x,x,x,x,x]\n"
	for name := 'b'; name < 'j'; name++ {
		bomb += fmt.Sprintf("%c: &%[1]c [%s]\n", name, strings.Repeat(fmt.Sprintf("*%c,", name-1), 10))
	}
	for input, want := range map[string]string{
		"name: a\nlisen: x":                               `f.yaml line 2: unknown key "lisen"; did you mean listen?`,
		"policies:\n- exchange: a\n  shard: 2":            `line 3: unknown key "shard"; did you mean shards?`,
		"log_level: info\nLog-Level: warn":                "line 2: log_level is already set on line 1",
		"\npolicies:\n- queue: a":                         "line 3: queue: a queue policy needs a key",
		"policies:\n- shards: 2":                          "line 2: policies: a policy needs a queue or an exchange",
		"exchange: a\nqueue: b":                           "not both",
		"exchange: '*'":                                   "line 1: exchange: error parsing regexp",
		"exchange: a\nweights:\n- 1\n- 0":                 `line 4: weights: "0" is not a whole number from 1 to 100`,
		"exchange: a\nshards: 3\nweights: [1]":            "line 3: weights: 1 weights were given for 3 shards",
		"exchange: a\ngroup: " + strings.Repeat("g", 129): "longer than 128",
		"exchange: a\nstream_name: s\nweights: 1":         "streams take no weights",
		"exchange: a\nbackend: quorum\nmax_age: 1D":       "line 3: max_age: is for streams",
		"exchange: a\narguments: {message-ttl: 1}":        "is not a queue argument",
		"exchange: a\narguments: {x-message-ttl: 1min}":   `x-message-ttl: "1min" is not a whole number`,
		"heartbeat: 2":                                    "with a unit",
		"grace: 1M":                                       "M is months",
		"listen: 5672":                                    "write HOST:PORT",
		"name: [a]":                                       "takes one value",
		"name: a\n---\nname: b":                           "line 3: a second YAML document",
		"name: a\n\tgrace: 1s":                            "line 2",
		"listen_tls_cert: a":                              "needs listen_tls_key",
		"broker: amqp://h\nbroker_tls_ca: a":              "has no effect",
		"broker: [amqp://a, amqps://b]":                   "mixes",
		"broker_password:hunter2":                         "a space after each colon",
		"broker_password=hunter2: x":                      "did you mean broker_password?",
		"broker_password: *hunter2":                       "quote text",
		"broker_password: !hunter2":                       "quote text",
		"broker: amqp://u:hunter2%zz@h":                   "percent-encode",
		"broker: amqp://u:1/hunter2@h":                    "percent-encode",
		"broker: amqp://u:hunter2":                        "is not valid",
		"broker: u:hunter2@h":                             "must start with amqp://",
		"broker: amqp://h?password=hunter2":               "no ?parameters",
		"admin_password: hunter2\nadmin_password_file: f": "give this or admin_password, not both",
		"admin_login: never":                              "not one of remote, always",
		"management: on":                                  "takes a URL or off",
		"management: http://u:#hunter2@h":                 "percent-encode",
		"listen: amqp://u:hunter2 x@h":                    "amqp://***@h",
		"--shards=4":                                      "--shards: a policy needs a queue",
		"--exchange=":                                     "--exchange: a policy needs a queue",
		"--exchange=a --exchange=b":                       "given twice",
		"--policies=[{exchange:a}]":                       "--policies line 1: unknown key",
		"SHARDPROXY_BROKER_URL=amqp://u:hunter2@h":        "did you mean SHARDPROXY_BROKER?",
		"SHARDPROXY_STREAM_PORT=70000":                    "SHARDPROXY_STREAM_PORT: ",
		"a: &a [*a]":                                      "nest deeper",
		bomb:                                              "more than 100000 values",
		strings.Repeat("#", maxFileSize+1):                "is larger than",
	} {
		file, words := input, []string(nil)
		if strings.HasPrefix(input, "--") || strings.HasPrefix(input, variablePrefix) {
			file, words = "", strings.Fields(input)
		}
		_, err := load(t, file, words...)
		if _, ours := errors.AsType[*Error](err); !ours || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.60q: got %v, want %q", input, err, want)
		}
	}
}

func TestCheckListen(t *testing.T) {
	for addresses, loops := range map[[2]string]bool{
		{"127.0.0.1", "localhost"}: true, {":5672", "127.0.0.1"}: true, {"127.0.0.1:5673", "localhost"}: false,
		{"0.0.0.0", "rabbit"}: false, {"127.0.0.2", "127.0.0.1"}: false,
	} {
		if err := loaded(t, "", "--listen", addresses[0], "--broker", "amqp://"+addresses[1]).CheckListen(); (err != nil) != loops {
			t.Errorf("%v: %v", addresses, err)
		}
	}
}

func TestEverySettingIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	must(t, err)
	for _, key := range allKeys() {
		if !strings.Contains(string(page), "`"+key+"`") {
			t.Errorf("docs/configuration.md lacks %s", key)
		}
	}
}

func FuzzPolicies(f *testing.F) {
	_, policies, _ := strings.Cut(sample(f), "policies:")
	f.Add(policies)
	f.Add("[&a {exchange: a, arguments: '{x-a: true}'}, {<<: *a, start: 2h}]")
	f.Fuzz(func(t *testing.T, text string) {
		cfg, err := FromArgs("--broker=amqp://h", "--policies", text)
		if err != nil {
			return
		}
		for _, p := range cfg.Policies {
			if p.Pattern == nil || p.Shards < 1 || len(p.Key) == 0 || p.Arguments.Validate() != nil {
				t.Errorf("accepted %+v", p)
			}
		}
	})
}
