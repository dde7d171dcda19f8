package rabbit_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestEachStartsFromTheLastThatWorked(t *testing.T) {
	d := &rabbit.Dialer{Endpoints: []rabbit.Endpoint{{Address: "a"}, {Address: "b"}, {Address: "c"}}}
	expect := func(up, want string) {
		t.Helper()
		tried := ""
		err := d.Each(t.Context(), func(endpoint rabbit.Endpoint) error {
			if tried += endpoint.Address; endpoint.Address != up {
				return errors.New("down")
			}
			return nil
		})
		if tried != want || (err != nil) != (up == "") {
			t.Errorf("tried %s, want %s; error %v", tried, want, err)
		}
	}
	expect("b", "ab")
	expect("b", "b")
	expect("", "bca")
	d.Rotate()
	expect("a", "ca")
	if _, err := new(rabbit.Dialer).Connect(t.Context(), "/", "test"); err == nil {
		t.Error("no addresses gave no error")
	}
}

func TestConnect(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	d := vhost.Dialer()
	direct := d.Endpoints[0]
	through := func(relay *rig.Relay) rabbit.Endpoint {
		endpoint := direct
		endpoint.Address = relay.Addr()
		return endpoint
	}
	dead, flaky := rig.NewRelay(t, direct.Address), rig.NewRelay(t, direct.Address)
	dead.Refuse()
	d.Endpoints = []rabbit.Endpoint{through(dead), through(flaky)}

	ctx, cancel := context.WithCancel(t.Context())
	connection, err := d.Connect(ctx, vhost.Name, "test")
	cancel()
	rig.Check(t, "connecting past a dead address", err)
	_, err = connection.Channel()
	rig.Check(t, "opening a channel", err)
	flaky.Silence()
	connection.Shutdown()
	rig.Eventually(t, "the connection to a silent broker ends", connection.IsClosed)

	direct.Password = func() string { return "hunter2" }
	d = &rabbit.Dialer{Endpoints: []rabbit.Endpoint{direct}}
	if _, err := d.Connect(t.Context(), vhost.Name, "test"); err == nil || strings.Contains(err.Error(), "hunter2") || !strings.Contains(err.Error(), direct.Address) {
		t.Errorf("wrong password: %v", err)
	}
}
