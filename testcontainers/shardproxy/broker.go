package shardproxy

import (
	"context"
	"strings"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/network"
	"github.com/testcontainers/testcontainers-go/wait"
)

const (
	defaultBrokerImage = "rabbitmq:4.2.5-management"

	brokerHost     = "rabbitmq"
	streamPort     = "5552/tcp"
	managementPort = "15672/tcp"

	brokerPlugins = "[rabbitmq_management, rabbitmq_stream].\n"
	brokerConfig  = "loopback_users.guest = false\nstream.advertised_host = " + brokerHost + "\n"
)

// Broker is the RabbitMQ behind the sidecars.
type Broker struct {
	testcontainers.Container
}

func (c *Container) runBroker(ctx context.Context, settings options) error {
	defaults := []testcontainers.ContainerCustomizer{
		network.WithNetwork([]string{brokerHost}, c.Network),
		testcontainers.WithExposedPorts(amqpPort, streamPort, managementPort),
		withText("/etc/rabbitmq/enabled_plugins", brokerPlugins),
		withText("/etc/rabbitmq/conf.d/50-shardproxy.conf", brokerConfig),
		testcontainers.WithWaitStrategyAndDeadline(startupTimeout,
			wait.ForLog("Server startup complete").WithStartupTimeout(startupTimeout)),
	}
	started, err := testcontainers.Run(ctx, settings.brokerImage, append(defaults, settings.brokerOptions...)...)
	if started != nil {
		c.Broker = &Broker{started}
	}
	return withLog(ctx, started, err)
}

func withText(path, text string) testcontainers.CustomizeRequestOption {
	return testcontainers.WithFiles(testcontainers.ContainerFile{Reader: strings.NewReader(text), ContainerFilePath: path, FileMode: readable})
}

// AmqpURL reaches the broker without passing a sidecar.
func (b *Broker) AmqpURL(ctx context.Context) (string, error) {
	return accountURL(ctx, b, "amqp", amqpPort)
}

// StreamURL is for stream clients. The broker advertises a name that only
// containers resolve, so set the client up as for a load balancer.
func (b *Broker) StreamURL(ctx context.Context) (string, error) {
	return accountURL(ctx, b, "rabbitmq-stream", streamPort)
}

// ManagementURL is the base of the management API, with the broker's account.
func (b *Broker) ManagementURL(ctx context.Context) (string, error) {
	return accountURL(ctx, b, "http", managementPort)
}
