// Package shardproxy is a testcontainers-go module that starts RabbitMQ, with
// streams, and one or more shardproxy sidecars in front of it.
package shardproxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"
	"time"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/network"
	"github.com/testcontainers/testcontainers-go/wait"
)

const (
	amqpPort  = "5672/tcp"
	adminPort = "15680/tcp"
	account   = "guest:guest"

	adminPasswordVariable = "SHARDPROXY_ADMIN_PASSWORD" //nolint:gosec // It is only a name.

	startupTimeout = 2 * time.Minute
	// maxLogBytes is how much of a failed container's log goes into the error.
	maxLogBytes = 4 << 10
)

// Container is a broker and its pool of sidecars. Its methods, except
// Terminate, are those of the first sidecar.
type Container struct {
	*Sidecar
	Sidecars []*Sidecar
	Broker   *Broker
	// Network joins them all. On it the broker is "rabbitmq", and the sidecars
	// are "shardproxy-0", "shardproxy-1" and so on.
	Network *testcontainers.DockerNetwork
}

// Sidecar is one member of the pool.
type Sidecar struct {
	testcontainers.Container
}

// Run starts a broker and sidecars of the image img, and waits until all are
// ready. Options of testcontainers-go apply to each sidecar. Terminate the
// result even when there is an error: it holds whatever was started.
func Run(ctx context.Context, img string, opts ...testcontainers.ContainerCustomizer) (*Container, error) {
	settings, err := gather(opts)
	if err != nil {
		return nil, err
	}
	c := &Container{}
	if c.Network, err = network.New(ctx); err != nil {
		return nil, fmt.Errorf("create network: %w", err)
	}
	if err := c.runBroker(ctx, settings); err != nil {
		return c, fmt.Errorf("run rabbitmq: %w", err)
	}
	for i := range settings.sidecars {
		name := fmt.Sprintf("shardproxy-%d", i)
		if err := c.runSidecar(ctx, img, name, opts); err != nil {
			return c, fmt.Errorf("run %s: %w", name, err)
		}
	}
	return c, nil
}

func (c *Container) runSidecar(ctx context.Context, img, name string, opts []testcontainers.ContainerCustomizer) error {
	defaults := []testcontainers.ContainerCustomizer{
		network.WithNetwork([]string{name}, c.Network),
		testcontainers.WithExposedPorts(amqpPort, adminPort),
		testcontainers.WithCmd("run"),
		testcontainers.WithEnv(map[string]string{
			"SHARDPROXY_BROKER":     "amqp://" + account + "@" + brokerHost + "/",
			"SHARDPROXY_MANAGEMENT": "http://" + brokerHost + ":15672",
			"SHARDPROXY_NAME":       name,
			// A published port is not loopback, so keys need a login.
			adminPasswordVariable: "guest",
			// Docker kills a container ten seconds after asking it to stop.
			"SHARDPROXY_GRACE": "3s",
		}),
		testcontainers.WithWaitStrategyAndDeadline(startupTimeout,
			wait.ForHTTP("/readyz").WithPort(adminPort).WithStartupTimeout(startupTimeout)),
	}
	started, err := testcontainers.Run(ctx, img, append(defaults, opts...)...)
	if started != nil {
		c.Sidecars = append(c.Sidecars, &Sidecar{started})
		c.Sidecar = c.Sidecars[0]
	}
	return withLog(ctx, started, err)
}

// withLog adds a container's last words, which name a mistake in its settings.
func withLog(ctx context.Context, container *testcontainers.DockerContainer, err error) error {
	if err == nil || container == nil {
		return err
	}
	log, logErr := container.Logs(ctx)
	if logErr != nil {
		return err
	}
	defer log.Close()
	text, _ := io.ReadAll(log)
	return fmt.Errorf("%w; its log ends:\n%s", err, strings.TrimSpace(string(text[max(0, len(text)-maxLogBytes):])))
}

// Terminate removes the sidecars, the broker and the network.
func (c *Container) Terminate(ctx context.Context, opts ...testcontainers.TerminateOption) error {
	if c == nil {
		return nil
	}
	opts = append([]testcontainers.TerminateOption{testcontainers.StopContext(ctx)}, opts...)
	var errs []error
	for _, sidecar := range c.Sidecars {
		errs = append(errs, testcontainers.TerminateContainer(sidecar.Container, opts...))
	}
	if c.Broker != nil {
		errs = append(errs, testcontainers.TerminateContainer(c.Broker.Container, opts...))
	}
	return errors.Join(append(errs, c.Network.Remove(ctx))...)
}

// AmqpURL is where an app connects to this sidecar, with the broker's account.
func (s *Sidecar) AmqpURL(ctx context.Context) (string, error) {
	return accountURL(ctx, s, "amqp", amqpPort)
}

// AdminURL is the base of /status.json, /metrics and the status page. It has
// the login that shows keys.
func (s *Sidecar) AdminURL(ctx context.Context) (string, error) {
	address, err := s.PortEndpoint(ctx, adminPort, "")
	if err != nil {
		return "", err
	}
	details, err := s.Inspect(ctx)
	if err != nil {
		return "", err
	}
	admin := url.URL{Scheme: "http", Host: address}
	for _, variable := range details.Config.Env {
		if password, found := strings.CutPrefix(variable, adminPasswordVariable+"="); found && password != "" {
			admin.User = url.UserPassword("guest", password)
		}
	}
	return admin.String(), nil
}

func accountURL(ctx context.Context, container testcontainers.Container, scheme, port string) (string, error) {
	address, err := container.PortEndpoint(ctx, port, "")
	if err != nil {
		return "", err
	}
	return scheme + "://" + account + "@" + address, nil
}
