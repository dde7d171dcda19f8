// Package config reads the settings from flags, variables and a YAML file.
package config

import (
	"crypto/tls"
	"log/slog"
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// Login says which clients of the admin address must log in to see keys.
type Login string

// The choices of Login.
const (
	LoginRemote Login = "remote"
	LoginAlways Login = "always"
)

// Config is a sidecar's checked settings.
type Config struct {
	// Listen is the address for apps.
	Listen string
	// ListenTLS is nil unless apps connect with TLS.
	ListenTLS *tls.Config
	// Admin is the read-only HTTP address, or "" for none.
	Admin string
	// AdminPassword returns the password that shows keys there. It is nil when there is none.
	AdminPassword func() string
	// AdminLogin says which clients need it.
	AdminLogin Login

	// Brokers has at least one entry. The first one's vhost is the home vhost.
	Brokers []rabbit.Endpoint
	// BrokerTLS returns the current settings for 0-9-1, stream and management
	// connections to host.
	BrokerTLS func(host string) (*tls.Config, error)
	// StreamPort is the stream protocol's port on each broker host.
	StreamPort int
	// StreamAddresses, when set, replace the hosts that the cluster advertises.
	StreamAddresses []string
	// Management is empty when it is off, and has one entry when a URL was given.
	Management []ManagementAPI
	// ManagementGuessed says that Management has the standard port of each broker
	// host, where nothing may answer.
	ManagementGuessed bool

	// Name is this member's name; a random suffix makes it unique.
	Name string
	// Gossip is host:port. An empty host is the local address that reaches the
	// broker, and "off" turns gossip off.
	Gossip string
	// GossipAdvertise is the address that peers use, when it differs.
	GossipAdvertise string
	Join            []string
	// JoinResolver is the DNS server for the names in Join, or "" for the system's.
	JoinResolver string

	// Heartbeat is for the sidecar's own connections.
	Heartbeat time.Duration
	// HandoverTimeout is how long a hand-over waits for the app's acks.
	HandoverTimeout time.Duration
	// Grace is how long a stopping sidecar goes on serving its apps.
	Grace time.Duration
	// Memory is the budget, in bytes, for messages held in the sidecar.
	Memory int64
	// MaxConnections limits app connections.
	MaxConnections int

	LogLevel slog.Level
	// LogFormat is "text" or "json".
	LogFormat string

	Policies routing.Policies
}

// ManagementAPI is one address of the management API with the account there.
type ManagementAPI struct {
	// URL has no credentials.
	URL      string
	User     string
	Password func() string
	// Suspect is the broker behind a guess, when that is not on its standard port.
	// Its host may then run several, and the API may be another's.
	Suspect *rabbit.Endpoint
}

// Dialer returns a dialer for the sidecar's own account.
func (c *Config) Dialer() *rabbit.Dialer {
	return &rabbit.Dialer{Endpoints: c.Brokers, TLSConfig: c.BrokerTLS, Heartbeat: c.Heartbeat, Name: "shardproxy " + c.Name}
}
