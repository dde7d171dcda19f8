package k8s_test

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// helmTemplate prepares Helm to render a copy of the example chart with these further values.
func helmTemplate(t *testing.T, values string) *exec.Cmd {
	t.Helper()
	need(t, "helm")
	dir := t.TempDir()
	rig.Check(t, "copy the charts", os.CopyFS(dir, os.DirFS("../helm")))
	helm := func(args ...string) *exec.Cmd {
		command := exec.Command("helm", args...)
		// With no home of the user's, Helm knows of no repository and no cluster.
		command.Dir, command.Env = dir, []string{"HOME=" + dir}
		return command
	}
	if output, err := helm("dependency", "update", "example").CombinedOutput(); err != nil {
		t.Fatalf("helm dependency update: %v\n%s", err, output)
	}
	rig.Check(t, "write the values", os.WriteFile(filepath.Join(dir, "values.yaml"), []byte(values), 0o600))
	return helm("template", "orders", "example", "--values=values.yaml")
}

func renderChart(t *testing.T, values string) manifests {
	t.Helper()
	return renderWith(t, helmTemplate(t, values))
}

// operatorSecret has the keys that the operator's internal/resource/default_user_secret.go gives NAME-default-user, as of
// its commit 06cda8e8. It takes any password from default_pass, and does not encode it in connection_string.
func operatorSecret(user rig.User, host, port string) map[string]string {
	return map[string]string{
		"username": user.Name, "password": user.Password, "host": host, "port": port, "provider": "rabbitmq", "type": "rabbitmq",
		"connection_string": "amqp://" + user.Name + ":" + user.Password + "@" + host + ":" + port + "/",
	}
}

const awkwardPassword = `p@ss/w:rd?#%41 $(RABBITMQ_HOST)$$,"[x]`

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// environ gives a container's variables as the kubelet would, in a namespace that has the operator's Secret.
func environ(t *testing.T, c container, secret map[string]string) (entries []string) {
	t.Helper()
	known := map[string]string{"$$": "$"}
	for _, variable := range c.Env {
		value := reference.ReplaceAllStringFunc(variable.Value, func(match string) string {
			if value, defined := known[match]; defined {
				return value
			}
			return match
		})
		if from := variable.ValueFrom.SecretKeyRef; from.Name != "" {
			if value = secret[from.Key]; value == "" || from.Name != "rabbitmq-default-user" {
				t.Fatalf("the pod cannot start without %+v", from)
			}
		}
		known["$("+variable.Name+")"] = value
		entries = append(entries, variable.Name+"="+value)
	}
	return entries
}

// The operator's Service has the ports 5672 and 15672, and none for streams.
func TestChartRunsWithTheOperatorsSecretAndService(t *testing.T) {
	need(t, "helm")
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	user := vhost.NewUser(t, ".*", ".*", ".*")
	user.Password = awkwardPassword
	rig.Check(t, "set the password", rig.Done(vhost.Management.PutUser(user.Name,
		rabbithole.UserSettings{Password: user.Password, Tags: rabbithole.UserTags{"administrator"}})))
	api := rig.NewRelayOnPort(t, 15672, strings.TrimPrefix(vhost.Broker.ManagementURL, "http://"))
	host, port, err := net.SplitHostPort(api.Beside(t, vhost.Broker.Address).Addr())
	rig.Check(t, "read the address", err)

	sidecar := renderChart(t, "shardproxy: {vhost: "+vhost.Name+"}").pod(t, "orders").Spec.InitContainers[0]
	// A pod has its ports to itself, and a test does not.
	env := slices.DeleteFunc(environ(t, sidecar, operatorSecret(user, host, port)), func(entry string) bool {
		return strings.HasPrefix(entry, "SHARDPROXY_LISTEN=") || strings.HasPrefix(entry, "SHARDPROXY_ADMIN=")
	})
	running := rig.StartSidecar(t, vhost, rig.SidecarOptions{Env: env, Settings: map[string]any{"broker": nil, "stream_port": nil, "management": ""}})

	app := rig.Dial(t, running.URLAs(user))
	rig.DeclareQueue(t, app, "orders", amqp.Table{"x-queue-type": "quorum"})
	var history traffic.History
	history.NewPublisher(t, app, traffic.PublisherOptions{
		Queue: "orders", Edit: func(m traffic.Message, p *amqp.Publishing) { p.Headers = amqp.Table{"order-id": m.Key} },
	}).Publish(t, 200)
	history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	history.AwaitAll(t)
	history.Check(t)
	rig.Eventually(t, "the queue has the chart's 16 shards", func() bool { return len(running.Shards(t, "orders")) == 16 })
}

func TestChartPassesValuesOnAsTheyAre(t *testing.T) {
	t.Parallel()
	const policies = `[{queue: '^(a|b)$(c)?$$', key: ['routing-key=~^<(\d+)>', "json:é"], arguments: {x-message-ttl: 86400000}}]`
	const settings = `{memory: 200000000, join: [one, two], log-format: json, admin_login: null}`
	secret := operatorSecret(rig.User{Name: "me", Password: awkwardPassword}, "rabbitmq.shop.svc", "5671")
	loadChart := func(values string) *config.Config {
		sidecar := renderChart(t, "shardproxy: "+values).pod(t, "orders").Spec.InitContainers[0]
		cfg, err := config.Load(config.Sources{Environ: environ(t, sidecar, secret)})
		rig.Check(t, "load the settings", err)
		return cfg
	}
	cfg := loadChart(`{vhost: "/eu shop+1", tls: true, adminPort: 9000, policies: ` + policies + `, settings: ` + settings + `}`)
	if b := cfg.Brokers[0]; b.Address != "rabbitmq.shop.svc:5671" || !b.TLS || b.VHost != "/eu shop+1" || b.Password() != awkwardPassword {
		t.Errorf("the broker is %q in %q, with TLS %t", b.Address, b.VHost, b.TLS)
	}
	if cfg.Memory != 200_000_000 || len(cfg.Join) != 2 || cfg.Admin != ":9000" || cfg.Listen != "127.0.0.1:5672" {
		t.Errorf("memory is %d, join %q, admin %q and listen %q", cfg.Memory, cfg.Join, cfg.Admin, cfg.Listen)
	}
	want, err := config.Load(config.Sources{Environ: []string{"SHARDPROXY_BROKER=amqp://rabbitmq", "SHARDPROXY_POLICIES=" + policies}})
	rig.Check(t, "load the policies", err)
	if !reflect.DeepEqual(cfg.Policies, want.Policies) {
		t.Errorf("the policies are %+v, want %+v", cfg.Policies, want.Policies)
	}

	delete(secret, "host")
	if b := loadChart(`{settings: {broker: ["amqp://one/", "amqp://two/"]}}`).Brokers; len(b) != 2 || b[1].Password() != awkwardPassword {
		t.Error("brokers that are given by URL do not get the Secret's account")
	}
}

func TestChartSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{
		`{image: ""}`:                  "set shardproxy.image",
		`{secret: ""}`:                 "set shardproxy.secret",
		`{polices: []}`:                "polices",
		`{settings: {admin: ":9000"}}`: "set shardproxy.adminPort",
	} {
		if output, err := helmTemplate(t, "shardproxy: "+values).CombinedOutput(); err == nil || !strings.Contains(string(output), want) {
			t.Errorf("with %s, want a failure that says %q, got %v:\n%s", values, want, err, output)
		}
	}
}

// The kustomize component's probes and resources are checked against the sidecar's settings, so the chart must have the same.
func TestChartAgreesWithTheComponent(t *testing.T) {
	t.Parallel()
	chart := renderChart(t, "shardproxy: {readiness: true}").pod(t, "orders").Spec.InitContainers[0]
	component := render(t, "example").pod(t, "orders").Spec.InitContainers[0]
	chart.Env, component.Env, component.VolumeMounts = nil, nil, nil
	if !reflect.DeepEqual(chart, component) {
		t.Errorf("the chart makes\n%+v\nand the component\n%+v", chart, component)
	}
}
