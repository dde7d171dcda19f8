package clients_test

import (
	"crypto/tls"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// secured is a sidecar with TLS and client certificates on both sides, whose
// secrets are files that a test can renew.
type secured struct {
	*rig.Sidecar
	t            *testing.T
	dir          string
	vhost        *rig.VHost
	link         *rig.Relay
	apps         *rig.Authority
	account, app rig.User
}

func (s *secured) path(name string) string { return filepath.Join(s.dir, name) }

func (s *secured) write(name, text string) {
	rig.Check(s.t, "write "+name, os.WriteFile(s.path(name), []byte(text), 0o600))
}

func (s *secured) install(name string, certificate rig.Certificate) {
	for suffix, source := range map[string]string{".crt": certificate.CertFile, ".key": certificate.KeyFile} {
		text, err := os.ReadFile(source)
		rig.Check(s.t, "read "+source, err)
		s.write(name+suffix, string(text))
	}
}

func secure(address string) string { return strings.Replace(address, "amqp://", "amqps://", 1) }

func startSecured(t *testing.T, node *rig.Node) *secured {
	vhost := node.NewVHost(t)
	s := &secured{
		t: t, dir: t.TempDir(), vhost: vhost, link: rig.NewRelay(t, node.TLSAddress), apps: rig.NewAuthority(t),
		account: vhost.NewUser(t, ".*", ".*", ".*"), app: vhost.NewUser(t, ".*", ".*", ".*"),
	}
	s.install("listen", s.apps.Issue(t, "first"))
	s.install("broker", node.Authority.Issue(t, s.account.Name))
	s.write("password", s.account.Password+"\n")
	s.Sidecar = rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: `- {queue: ^orders, key: "header:key", shards: 2, backend: stream}`,
		Settings: map[string]any{
			"broker":               "amqps://" + s.account.Name + "@" + s.link.Addr() + "/" + url.PathEscape(vhost.Name),
			"broker_password_file": s.path("password"), "stream_port": node.TLSStreamPort, "management": node.TLSManagementURL,
			"broker_tls_ca": node.Authority.File, "broker_tls_cert": s.path("broker.crt"), "broker_tls_key": s.path("broker.key"),
			"listen_tls_client_ca": s.apps.File, "listen_tls_cert": s.path("listen.crt"), "listen_tls_key": s.path("listen.key"),
			"log_level": "debug",
		},
	})
	return s
}

func (s *secured) dial(user rig.User, config *tls.Config, mechanisms ...amqp.Authentication) (*amqp.Connection, error) {
	connection, err := amqp.DialConfig(secure(s.URLAs(user)), amqp.Config{TLSClientConfig: config, SASL: mechanisms})
	if err == nil {
		s.t.Cleanup(func() { _ = connection.Close() })
	}
	return connection, err
}

func (s *secured) trusted() *tls.Config { return s.apps.ClientConfig(s.apps.Issue(s.t, "app")) }

// shard sends traffic through a new queue, which takes all three ways to the
// broker, and returns the name in the sidecar's certificate.
func (s *secured) shard(queue string) string {
	app, err := s.dial(s.app, s.trusted())
	rig.Check(s.t, "connect", err)
	rig.DeclareQueue(s.t, app, queue, nil)
	var history traffic.History
	history.NewPublisher(s.t, app, traffic.PublisherOptions{Queue: queue, Size: 20_000}).Publish(s.t, 200)
	history.Consume(s.t, app, traffic.ConsumerOptions{Queue: queue})
	history.AwaitAll(s.t)
	history.Check(s.t)
	rig.Eventually(s.t, "the traffic shows on the shards", func() bool {
		counts := published(s.t, s.Sidecar, queue)
		return len(counts) == 2 && counts[0]+counts[1] == 200
	})
	return app.ConnectionState().PeerCertificates[0].Subject.CommonName
}

// insistent asks for EXTERNAL under the name of an offered mechanism at first,
// because the client picks only among those.
type insistent struct{ asked bool }

func (i *insistent) Response() string { return "" }

func (i *insistent) Mechanism() string {
	defer func() { i.asked = true }()
	if i.asked {
		return "EXTERNAL"
	}
	return "PLAIN"
}

func (s *secured) checkRefusals(node *rig.Node) {
	t := s.t
	for what, config := range map[string]*tls.Config{
		"no certificate":           s.apps.ClientConfig(),
		"a stranger's certificate": s.apps.ClientConfig(rig.NewAuthority(t).Issue(t, "app")),
	} {
		if _, err := s.dial(s.app, config); err == nil {
			t.Errorf("an app with %s got in", what)
		}
	}
	if _, err := amqp.Dial(s.URLAs(s.app)); err == nil {
		t.Error("an app without TLS got in")
	}
	if _, err := s.dial(rig.User{Name: s.app.Name, Password: "password-mistyped"}, s.trusted()); !errors.Is(err, amqp.ErrCredentials) {
		t.Errorf("a wrong password gave %v", err)
	}

	direct, err := amqp.DialTLS_ExternalAuth(secure(s.vhost.URLAt(node.TLSAddress)), node.Authority.ClientConfig(node.Authority.Issue(t, s.account.Name)))
	rig.Check(t, "the broker itself takes EXTERNAL with the sidecar's name", err)
	_ = direct.Close()
	if _, err := s.dial(s.app, s.trusted(), &amqp.ExternalAuth{}); !errors.Is(err, amqp.ErrSASL) {
		t.Errorf("EXTERNAL is on offer: %v", err)
	}
	if _, err := s.dial(s.app, s.trusted(), &insistent{}); err == nil || !strings.Contains(err.Error(), "shardproxy's certificate") {
		t.Errorf("EXTERNAL, though not on offer, gave %v", err)
	}
}

func testTLS(t *testing.T, node *rig.Node) {
	s := startSecured(t, node)
	if name := s.shard("orders"); name != "first" {
		t.Errorf("the sidecar showed certificate %q", name)
	}
	s.checkRefusals(node)
	shown := rig.CLI(t, "doctor", "--config", s.ConfigFile) + rig.CLI(t, "route", "orders", "--config", s.ConfigFile)
	contains(t, shown, "Faults: 0. Warnings: 0.", "the layout in the control log")
	distrust := rig.TryCLI(t, "doctor", "--config", s.ConfigFile, "--broker-tls-ca", s.apps.File)
	contains(t, distrust.Stdout, "unknown authority")

	// The broker learns of the new password before the file does.
	settings := rabbithole.UserSettings{Password: "password-renewed", Tags: rabbithole.UserTags{"management"}}
	rig.Check(t, "change the password", rig.Done(node.Management.PutUser(s.account.Name, settings)))
	s.link.Cut()
	rig.Eventually(t, "the sidecar is locked out", func() bool { return !s.Ready() })
	shown += s.pages() + rig.TryCLI(t, "doctor", "--config", s.ConfigFile).Stdout
	s.install("listen", s.apps.Issue(t, "second"))
	s.install("broker", node.Authority.Issue(t, "renewed"))
	s.write("password", settings.Password)
	s.AwaitReady(t)
	if name := s.shard("orders-2"); name != "second" {
		t.Errorf("after a renewal the sidecar showed certificate %q", name)
	}
	contains(t, node.Ctl(t, "list_connections", "peer_cert_subject"), "CN=renewed")

	s.write("listen.key", "half written")
	if name := s.shard("orders-3"); name != "second" {
		t.Errorf("with a broken key file the sidecar showed certificate %q", name)
	}
	for line := range strings.Lines(shown + s.pages() + s.Log()) {
		for _, password := range []string{s.account.Password, s.app.Password, settings.Password, "password-mistyped"} {
			if strings.Contains(line, password) {
				t.Errorf("a password shows: %s", line)
			}
		}
	}
}

func (s *secured) pages() (text string) {
	for _, path := range []string{"/readyz", "/status.json", "/metrics"} {
		body, _ := s.Get(path)
		text += body
	}
	return text
}
