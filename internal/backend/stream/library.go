package stream

import (
	"context"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/logs"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"
)

// libraryTimeout bounds one request. Deleting 1,024 partitions is one.
const libraryTimeout = 2 * time.Minute

// The library's log repeats the errors that it returns, on standard error.
func init() { logs.SetLogger(silent{}) }

type silent struct{}

func (silent) Debug(string, ...any) {}
func (silent) Info(string, ...any)  {}
func (silent) Warn(string, ...any)  {}
func (silent) Error(string, ...any) {}

// withLibrary runs use on the official client. That takes no context and
// redials for ever, so it only gets an address that has just worked, and at
// most one call is left behind until the broker returns.
func (c *Backend) withLibrary(ctx context.Context, use func(*stream.Environment) error) error {
	conn, err := c.dial(ctx, anyNode, "stream topology")
	if err != nil {
		return err
	}
	conn.Close()
	options, err := c.libraryOptions(c.seeds(anyNode)[0])
	if err != nil {
		return err
	}
	if err := c.library.Acquire(ctx, 1); err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() {
		defer c.library.Release(1)
		env, err := stream.NewEnvironment(options)
		if err == nil {
			err = use(env)
			_ = env.Close()
		}
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Backend) libraryOptions(target nodeAddress) (*stream.EnvironmentOptions, error) {
	host, portText, err := net.SplitHostPort(target.address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.Atoi(portText)
	if err != nil {
		return nil, err
	}
	// The library pastes these into a URL as they are, and unescapes the vhost twice.
	options := stream.NewEnvironmentOptions().SetHost(strings.TrimSuffix(target.address, ":"+portText)).SetPort(port).
		SetUser(url.User(target.endpoint.User).String()).SetPassword(url.User(target.endpoint.Password()).String()).
		SetVHost(url.PathEscape(url.QueryEscape(c.options.VHost))).
		SetRPCTimeout(libraryTimeout).SetReadBuffer(0).SetWriteBuffer(0)
	if !target.endpoint.TLS {
		return options, nil
	}
	config, err := c.options.Dialer.TLSConfig(host)
	if err != nil {
		return nil, err
	}
	config = config.Clone()
	if config.ServerName == "" {
		config.ServerName = host
	}
	return options.IsTLS(true).SetTLSConfig(config), nil
}
