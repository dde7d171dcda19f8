package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const usualShards = 8

// The names of the paths that targets refer to.
const (
	viaPlugin = "sharding plugin, 8 shards"
	viaRelay  = "classic queue through the sidecar"
	viaSink   = "confirm and discard"
)

func direct(backend string) string     { return "one " + backend + " queue" }
func viaHAProxy(backend string) string { return backend + " queue through HAProxy" }
func sharded(backend string) string    { return "sidecar, 8 " + backend + " shards" }

// path is one way for the app's messages to go.
type path struct {
	name string
	open func(rig.T, *rig.VHost) endpoint
	// consumers is 0 where nothing comes back. The plugin needs one for each
	// shard, so the classic shards that it is compared with get as many.
	consumers int
}

// endpoint is a path that is ready for the app.
type endpoint struct {
	url string
	// proxy is the process between app and broker, if any.
	proxy       *rig.Process
	consumeArgs amqp.Table
}

// paths includes HAProxy in front of each of the given kinds of queue.
func paths(t rig.T, proxiedKinds ...string) []path {
	all := []path{
		{direct("classic"), plainQueue("classic"), 1},
		{direct("quorum"), plainQueue("quorum"), 1},
		{direct("stream"), plainQueue("stream"), 1},
		{viaPlugin, pluginShards, usualShards},
		{viaRelay, relayed, 1},
		{sharded("classic"), sidecarShards("classic", usualShards), usualShards},
		{sharded("quorum"), sidecarShards("quorum", usualShards), 1},
		{sharded("stream"), sidecarShards("stream", usualShards), 1},
		{viaSink, sink, 0},
	}
	if _, err := exec.LookPath("haproxy"); err != nil {
		t.Logf("install haproxy to measure the targets that compare with it")
		return all
	}
	for _, kind := range proxiedKinds {
		all = append(all, path{viaHAProxy(kind), haproxy(kind), 1})
	}
	return all
}

func declareExchange(t rig.T, connection *amqp.Connection, kind string) *amqp.Channel {
	channel := rig.Channel(t, connection)
	rig.Check(t, "declare the exchange", channel.ExchangeDeclare(name, kind, true, false, false, false, nil))
	return channel
}

func plainQueue(kind string) func(rig.T, *rig.VHost) endpoint {
	return func(t rig.T, vhost *rig.VHost) endpoint {
		connection := vhost.Dial(t)
		rig.DeclareQueue(t, connection, name, amqp.Table{amqp.QueueTypeArg: kind})
		rig.Check(t, "bind", declareExchange(t, connection, "fanout").QueueBind(name, "", name, false, nil))
		e := endpoint{url: vhost.URL()}
		if kind == "stream" {
			e.consumeArgs = amqp.Table{"x-stream-offset": "first"}
		}
		return e
	}
}

func pluginShards(t rig.T, vhost *rig.VHost) endpoint {
	rig.Check(t, "set the plugin's policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, name, rabbithole.Policy{
		Pattern: "^" + name + "$", ApplyTo: "exchanges",
		Definition: rabbithole.PolicyDefinition{"shards-per-node": usualShards, "routing-key": "1"},
	})))
	declareExchange(t, vhost.Dial(t), "x-modulus-hash")
	rig.Eventually(t, "the plugin has bound its shards", func() bool {
		bindings, err := vhost.Management.ListExchangeBindingsWithSource(vhost.Name, name)
		return err == nil && len(bindings) == usualShards
	})
	return endpoint{url: vhost.URL()}
}

func sidecarShards(backend string, shards int) func(rig.T, *rig.VHost) endpoint {
	return func(t rig.T, vhost *rig.VHost) endpoint {
		policy := fmt.Sprintf("- {exchange: ^%s$, shards: %d, backend: %s}", name, shards, backend)
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policy})
		connection := sidecar.Dial(t)
		declareExchange(t, connection, "x-modulus-hash")
		rig.DeclareQueue(t, connection, name, nil)
		return endpoint{url: sidecar.URL(), proxy: sidecar.Process}
	}
}

// queueSidecar starts a sidecar that shards the queue by the traffic package's key.
func queueSidecar(t rig.T, vhost *rig.VHost, backend string, shards int) *rig.Sidecar {
	policy := fmt.Sprintf("- {queue: ^%s$, key: 'header:key', shards: %d, backend: %s}", name, shards, backend)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policy, Settings: map[string]any{"heartbeat": nil}})
	rig.Step(t, func(t rig.T) { rig.DeclareQueue(t, sidecar.Dial(t), name, nil) })
	return sidecar
}

func relayed(t rig.T, vhost *rig.VHost) endpoint {
	plainQueue("classic")(t, vhost)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: "- {exchange: ^other$}"})
	return endpoint{url: sidecar.URL(), proxy: sidecar.Process}
}

const haproxyConfig = `global
  maxconn 100
listen amqp
  mode tcp
  timeout connect 5s
  timeout client 5m
  timeout server 5m
  bind %s
  server broker %s
`

func haproxy(kind string) func(rig.T, *rig.VHost) endpoint {
	return func(t rig.T, vhost *rig.VHost) endpoint {
		plainQueue(kind)(t, vhost)
		address, file := rig.FreeAddress(t), filepath.Join(rig.TempDir(t), "haproxy.cfg")
		rig.Check(t, "configure HAProxy", os.WriteFile(file, fmt.Appendf(nil, haproxyConfig, address, vhost.Broker.Address), 0o600))
		return serve(t, vhost, address, exec.Command("haproxy", "-db", "-f", file))
	}
}

func sink(t rig.T, vhost *rig.VHost) endpoint {
	self, err := os.Executable()
	rig.Check(t, "find this program", err)
	address := rig.FreeAddress(t)
	return serve(t, vhost, address, exec.Command(self, "-sink", address))
}

func serve(t rig.T, vhost *rig.VHost, address string, cmd *exec.Cmd) endpoint {
	cmd.Stderr = os.Stderr
	process := rig.StartProcess(t, cmd)
	rig.Eventually(t, cmd.Path+" listens", func() bool { return rig.Listening(address) })
	return endpoint{url: vhost.URLAt(address), proxy: process}
}
