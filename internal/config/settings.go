package config

import (
	"log/slog"
	"math"
	"time"
)

// Group is a heading of the help.
type Group string

// The groups of settings.
const (
	GroupBroker  Group = "Broker"
	GroupPolicy  Group = "Policy"
	GroupSidecar Group = "Sidecar"
)

// setting is one YAML key, flag and variable that fills a part of a T.
type setting[T any] struct {
	key string
	// help has the name of the value in back quotes, as pflag wants it.
	help     string
	fallback string
	// choices are offered by shell completion.
	choices []string
	// list lets the flag be repeated.
	list bool
	// apply is nil where a neighbour reads the value along with its own.
	apply func(*T, value) error
}

// into stores what parse returns.
func into[T, V any](field func(*T) *V, parse parser[V]) func(*T, value) error {
	return func(target *T, v value) (err error) {
		*field(target), err = parse(v)
		return err
	}
}

func choice[T any, V ~string](key, help, fallback string, field func(*T) *V, choices ...string) setting[T] {
	return setting[T]{key: key, help: help, fallback: fallback, choices: choices, apply: into(field, oneOf[V](choices...))}
}

// applyAll goes in the table's order, so a setting can use those above it.
func applyAll[T any](table []setting[T], target *T, given values) error {
	for _, s := range table {
		v := given[s.key]
		if !v.given() {
			v = value{node: scalar(s.fallback), source: s.key}
		}
		if v.given() && s.apply != nil {
			if err := s.apply(target, v); err != nil {
				return v.blame(err)
			}
		}
	}
	return nil
}

func keysOf[T any](table []setting[T]) []string {
	keys := make([]string, len(table))
	for i, s := range table {
		keys[i] = s.key
	}
	return keys
}

// draft is a Config under construction.
type draft struct {
	Config
	given   values
	offline bool
}

const maxWait = 24 * time.Hour

var brokerSettings = []setting[draft]{
	{key: "broker", help: "amqp:// or amqps:// `URL` with the sidecar's own account; several are tried in turn", list: true,
		apply: (*draft).setBrokers},
	{key: "broker_user", help: "`NAME` of that account, in place of the URL's"},
	{key: "broker_password", help: "its `PASSWORD`, in place of the URL's"},
	{key: "broker_password_file", help: "`FILE` that holds the password; read again for each connection"},
	{key: "broker_tls_ca", help: "PEM `FILE` of the authorities that vouch for the broker (default: the system's)"},
	{key: "broker_tls_cert", help: "PEM `FILE` of the certificate to show to the broker"},
	{key: "broker_tls_key", help: "PEM `FILE` of that certificate's key"},
	{key: "broker_tls_server_name", help: "`NAME` to expect in the broker's certificate (default: the host dialled)"},
	{key: "stream_port", help: "`PORT` of the stream protocol (default 5552, or 5551 with amqps://)",
		apply: into(func(d *draft) *int { return &d.StreamPort }, integer(1, math.MaxUint16))},
	{key: "stream_addresses", help: "`HOST:PORT` to dial in place of advertised stream hosts, behind a load balancer or a port mapping", list: true,
		apply: (*draft).setStreamAddresses},
	{key: "management", help: "`URL` of the management API, which reveals a queue's settings, or off (default: the broker's host on port 15672, or 15671 with amqps://)",
		apply: (*draft).setManagement},
	{key: "management_user", help: "`NAME` of the account there (default: the broker account)"},
	{key: "management_password", help: "its `PASSWORD`"},
	{key: "management_password_file", help: "`FILE` that holds that password; read again for each request"},
}

var sidecarSettings = []setting[draft]{
	{key: "listen", help: "`HOST:PORT` for apps", fallback: "127.0.0.1:5672",
		apply: into(func(d *draft) *string { return &d.Listen }, localAddress(amqpPort))},
	{key: "listen_tls_cert", help: "PEM `FILE` of the certificate to show to apps; turns TLS on"},
	{key: "listen_tls_key", help: "PEM `FILE` of that certificate's key"},
	{key: "listen_tls_client_ca", help: "PEM `FILE` of the authorities for apps' certificates; makes those required"},
	{key: "admin", help: "`HOST:PORT` for health, metrics and status over HTTP, or off", fallback: "127.0.0.1:15680",
		apply: into(func(d *draft) *string { return &d.Admin }, orOff("", localAddress(adminPort)))},
	{key: "admin_password", help: "`PASSWORD` that shows keys in the status to clients beyond loopback"},
	{key: "admin_password_file", help: "`FILE` that holds that password; read again for each login"},
	choice("admin_login", "`CLIENTS` that must log in to see keys: remote, or always where a proxy makes them look local", string(LoginRemote),
		func(d *draft) *Login { return &d.AdminLogin }, string(LoginRemote), string(LoginAlways)),
	{key: "name", help: "this member's `NAME` in status and on the broker (default: the host name)",
		apply: into(func(d *draft) *string { return &d.Name }, shortName)},
	{key: "gossip", help: "`HOST:PORT` for the other sidecars, or off; no host means the local address that reaches the broker", fallback: ":7946",
		apply: into(func(d *draft) *string { return &d.Gossip }, orOff(GossipOff, localAddress(gossipPort)))},
	{key: "gossip_advertise", help: "`HOST:PORT` at which peers reach this sidecar, where that differs",
		apply: (*draft).setGossipAdvertise},
	{key: "join", help: "`HOST:PORT` of peers, besides those that the control log names", list: true,
		apply: (*draft).setJoin},
	{key: "join_resolver", help: "`HOST:PORT` of the DNS server for the names in join, such as Consul's (default: the system's)",
		apply: into(func(d *draft) *string { return &d.JoinResolver }, remoteAddress("53"))},
	{key: "heartbeat", help: "heartbeat `INTERVAL` of the sidecar's own connections; a frozen sidecar loses its shards after three", fallback: "2s",
		apply: into(func(d *draft) *time.Duration { return &d.Heartbeat }, interval(time.Second, time.Hour))},
	{key: "handover_timeout", help: "`INTERVAL` for which a hand-over waits for the app's acks", fallback: "10s",
		apply: into(func(d *draft) *time.Duration { return &d.HandoverTimeout }, interval(time.Millisecond, maxWait))},
	{key: "grace", help: "`INTERVAL` for which a stopping sidecar goes on serving its apps", fallback: "25s",
		apply: into(func(d *draft) *time.Duration { return &d.Grace }, interval(0, maxWait))},
	{key: "memory", help: "`SIZE` of the budget for messages held in the sidecar", fallback: "96MiB",
		apply: into(func(d *draft) *int64 { return &d.Memory }, size(1e6))},
	{key: "max_connections", help: "largest `NUMBER` of app connections", fallback: "10000",
		apply: into(func(d *draft) *int { return &d.MaxConnections }, integer(1, math.MaxInt32))},
	{key: "log_level", help: "`LEVEL` of the log: debug, info, warn or error", fallback: "info", choices: logLevels,
		apply: into(func(d *draft) *slog.Level { return &d.LogLevel }, logLevel)},
	choice("log_format", "`FORMAT` of the log: text or json", "text", func(d *draft) *string { return &d.LogFormat }, "text", "json"),
}

var listSettings = []setting[draft]{
	{key: "policies", help: "a list of policies as `YAML`", apply: (*draft).setPolicies},
}

var logLevels = []string{"debug", "info", "warn", "warning", "error"}

func logLevel(v value) (slog.Level, error) {
	name, err := oneOf[string](logLevels...)(v)
	levels := map[string]slog.Level{"debug": slog.LevelDebug, "warn": slog.LevelWarn, "warning": slog.LevelWarn, "error": slog.LevelError}
	return levels[name], err
}
