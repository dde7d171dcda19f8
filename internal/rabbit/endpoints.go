// Package rabbit reaches RabbitMQ with the sidecar's own account.
package rabbit

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"net"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// DialTimeout bounds a connect, and again its handshake, for each address.
const DialTimeout = 5 * time.Second

// Endpoint is one broker address with the sidecar's account there.
type Endpoint struct {
	// Address is host:port.
	Address string
	TLS     bool
	User    string
	// Password is a function so that it is never printed, and can be read again
	// from a renewed file.
	Password func() string
	VHost    string
}

// Dialer tries a cluster's addresses in turn, from the last that worked.
type Dialer struct {
	Endpoints []Endpoint
	// TLSConfig returns the current settings for reaching host.
	TLSConfig func(host string) (*tls.Config, error)
	// Heartbeat is for the sidecar's own connections. The broker drops one
	// after two to three of these in silence.
	Heartbeat time.Duration
	// Name starts the connection names that operators see on the broker.
	Name string

	preferred atomic.Int32
}

// Each calls try for each endpoint until one call succeeds.
func (d *Dialer) Each(ctx context.Context, try func(Endpoint) error) error {
	if len(d.Endpoints) == 0 {
		return errors.New("no broker address is set")
	}
	var failures []error
	first := int(d.preferred.Load())
	for i := range d.Endpoints {
		index := (first + i) % len(d.Endpoints)
		err := try(d.Endpoints[index])
		if err == nil {
			d.preferred.Store(int32(index))
			return nil
		}
		failures = append(failures, fmt.Errorf("broker %s: %w", d.Endpoints[index].Address, err))
		if ctx.Err() != nil {
			break
		}
	}
	return errors.Join(failures...)
}

// Rotate makes the next address the first to be tried.
func (d *Dialer) Rotate() { d.preferred.Store((d.preferred.Load() + 1) % int32(len(d.Endpoints))) }

// At returns a dialer for other addresses of the cluster, with the account of the first.
func (d *Dialer) At(addresses []string) *Dialer {
	other := &Dialer{TLSConfig: d.TLSConfig, Heartbeat: d.Heartbeat, Name: d.Name}
	for _, address := range addresses {
		endpoint := d.Endpoints[0]
		endpoint.Address = address
		other.Endpoints = append(other.Endpoints, endpoint)
	}
	return other
}

// Socket connects to one address, through TLS if asked.
func (d *Dialer) Socket(ctx context.Context, address string, secure bool) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: DialTimeout}
	if !secure {
		return dialer.DialContext(ctx, "tcp", address)
	}
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	config, err := d.TLSConfig(host)
	if err != nil {
		return nil, err
	}
	return (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, "tcp", address)
}

// Connection is a connection that can be ended at any time.
type Connection struct {
	raw    *amqp.Connection
	socket net.Conn
}

// Property is what the broker says of itself under a name, such as "version".
func (c *Connection) Property(name string) string {
	text, _ := c.raw.Properties[name].(string)
	return text
}

// LocalAddr is the address from which the broker is reached.
func (c *Connection) LocalAddr() net.Addr { return c.socket.LocalAddr() }

// IsClosed reports whether the connection has ended.
func (c *Connection) IsClosed() bool { return c.raw.IsClosed() }

// Alarms yields true when an alarm blocks the connection and false when that ends, until the
// connection does. It must be called before the first publish, and be read to its end.
func (c *Connection) Alarms() iter.Seq[bool] {
	notices := c.raw.NotifyBlocked(make(chan amqp.Blocking, 1))
	return func(yield func(bool) bool) {
		for notice := range notices {
			if !yield(notice.Active) {
				return
			}
		}
	}
}

// Abort drops the socket, which fails every call that waits on the broker.
func (c *Connection) Abort() { _ = c.socket.Close() }

// Shutdown closes politely, or abruptly when the broker does not answer.
func (c *Connection) Shutdown() {
	defer time.AfterFunc(time.Second, c.Abort).Stop()
	_ = c.raw.Close()
	c.Abort()
}

// Connect opens a connection to vhost; role ends its name.
func (d *Dialer) Connect(ctx context.Context, vhost, role string) (*Connection, error) {
	var connection *Connection
	err := d.Each(ctx, func(endpoint Endpoint) error {
		socket, err := d.Socket(ctx, endpoint.Address, endpoint.TLS)
		if err != nil {
			return err
		}
		handshake, cancel := context.WithTimeout(ctx, DialTimeout)
		defer cancel()
		defer context.AfterFunc(handshake, func() { _ = socket.Close() })()
		properties := amqp.NewConnectionProperties()
		properties.SetClientConnectionName(d.Name + " " + role)
		properties[KeyVersionProperty] = int32(2)
		opened, err := amqp.Open(socket, amqp.Config{
			SASL:  []amqp.Authentication{&amqp.PlainAuth{Username: endpoint.User, Password: endpoint.Password()}},
			Vhost: vhost, Heartbeat: d.Heartbeat, Properties: properties, Locale: "en_US",
		})
		if err != nil {
			_ = socket.Close()
			return explain(err)
		}
		connection = &Connection{opened, socket}
		return nil
	})
	return connection, err
}

// KeyVersionProperty is the client property with the newest version of key sources that this build reads.
const KeyVersionProperty = "shardproxy_key_version"
