package config_test

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestPasswordFileIsReadOnEachUse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "password")
	args := []string{"--broker=amqp://u:old@h", "--management=http://h/api/", "--broker-password-file", path}
	if _, err := config.FromArgs(args...); err == nil {
		t.Error("a missing file was accepted")
	}
	rig.Check(t, "write", os.WriteFile(path, []byte("first"), 0o600))
	cfg, err := config.FromArgs(args...)
	rig.Check(t, "load", err)
	for _, step := range [][2]string{{"one\n", "one"}, {"\ufeff two \r\n", " two "}, {"", " two "}, {"three", "three"}} {
		rig.Check(t, "write", os.WriteFile(path, []byte(step[0]), 0o600))
		if got := cfg.Brokers[0].Password(); got != step[1] || cfg.Management[0].Password() != got {
			t.Errorf("after writing %q the password is %q", step[0], got)
		}
	}
	cfg, err = config.Load(config.Sources{Environ: []string{"SHARDPROXY_BROKER=amqp://admin:own@h", "SHARDPROXY_CONFIG=testdata/account.yaml"}})
	rig.Check(t, "load", err)
	if e := cfg.Brokers[0]; e.User != "admin" || e.Password() != "own" {
		t.Errorf("a file's account beat a variable's URL: %s", e.User)
	}
}

// handshake joins the two sides of one Config, and returns who each side saw.
func handshake(t *testing.T, cfg *config.Config) (names string, err error) {
	listener, err := tls.Listen("tcp", "127.0.0.1:0", cfg.ListenTLS)
	rig.Check(t, "listen", err)
	defer func() { _ = listener.Close() }()
	dialled := make(chan net.Conn, 1)
	go func() {
		socket, _ := cfg.Dialer().Socket(t.Context(), listener.Addr().String(), true)
		dialled <- socket
	}()
	accepted, err := listener.Accept()
	rig.Check(t, "accept", err)
	err = accepted.(*tls.Conn).HandshakeContext(t.Context())
	for _, socket := range []net.Conn{<-dialled, accepted} {
		if secure, ok := socket.(*tls.Conn); ok {
			for _, certificate := range secure.ConnectionState().PeerCertificates {
				names += certificate.Subject.CommonName + " "
			}
			err = errors.Join(err, secure.NetConn().Close())
		}
	}
	return names, err
}

func TestCertificatesAreRenewed(t *testing.T) {
	authority := rig.NewAuthority(t)
	server, client := authority.Issue(t, "server"), authority.Issue(t, "client")
	args := []string{"--broker=amqps://h", "--broker-tls-ca", authority.File, "--listen-tls-client-ca", authority.File,
		"--listen-tls-cert", server.CertFile, "--listen-tls-key", server.KeyFile}
	withClient := append([]string{"--broker-tls-cert", client.CertFile, "--broker-tls-key", client.KeyFile}, args...)
	for what, args := range map[string][]string{
		"no client certificate": args,
		"wrong server name":     append([]string{"--broker-tls-server-name=other"}, withClient...),
	} {
		cfg, err := config.FromArgs(args...)
		rig.Check(t, "load", err)
		if _, err := handshake(t, cfg); err == nil {
			t.Errorf("%s was accepted", what)
		}
	}

	cfg, err := config.FromArgs(withClient...)
	rig.Check(t, "load", err)
	expect := func(want string) {
		t.Helper()
		if names, err := handshake(t, cfg); err != nil || names != want {
			t.Errorf("got %q, %v; want %q", names, err, want)
		}
	}
	next := rig.NewAuthority(t)
	nextServer, nextClient := next.Issue(t, "server2"), next.Issue(t, "client2")
	expect("server client ")
	rig.Check(t, "half a renewal", os.Rename(nextServer.CertFile, server.CertFile))
	expect("server client ")
	rig.Check(t, "the rest", errors.Join(os.Rename(nextServer.KeyFile, server.KeyFile), os.Rename(next.File, authority.File),
		os.Rename(nextClient.CertFile, client.CertFile), os.Rename(nextClient.KeyFile, client.KeyFile)))
	expect("server2 client2 ")
}
