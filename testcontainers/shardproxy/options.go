package shardproxy

import (
	"fmt"
	"strings"

	"github.com/testcontainers/testcontainers-go"
)

const (
	configPath       = "/etc/shardproxy/shardproxy.yaml"
	policiesVariable = "SHARDPROXY_POLICIES"
	// readable lets in the images' users, who are not root.
	readable = 0o644
)

type options struct {
	sidecars      int
	brokerImage   string
	brokerOptions []testcontainers.ContainerCustomizer
}

// Option is a setting of the whole pool.
type Option func(*options) error

// Customize does nothing. It lets an Option stand among the other options of Run.
func (Option) Customize(*testcontainers.GenericContainerRequest) error { return nil }

func gather(opts []testcontainers.ContainerCustomizer) (options, error) {
	settings := options{sidecars: 1, brokerImage: defaultBrokerImage}
	for _, opt := range opts {
		if apply, ok := opt.(Option); ok {
			if err := apply(&settings); err != nil {
				return options{}, err
			}
		}
	}
	return settings, nil
}

// WithSidecars sets the size of the pool. The default is one.
func WithSidecars(count int) Option {
	return func(o *options) error {
		if count < 1 {
			return fmt.Errorf("WithSidecars(%d): a pool needs at least one sidecar", count)
		}
		o.sidecars = count
		return nil
	}
}

// WithBrokerImage replaces rabbitmq:4.2.5-management with an image that is laid
// out like it.
func WithBrokerImage(img string) Option {
	return func(o *options) error {
		o.brokerImage = img
		return nil
	}
}

// WithBrokerOptions applies options of testcontainers-go to the broker.
func WithBrokerOptions(opts ...testcontainers.ContainerCustomizer) Option {
	return func(o *options) error {
		o.brokerOptions = append(o.brokerOptions, opts...)
		return nil
	}
}

// WithPolicy adds a policy in YAML, such as
// "{queue: orders, key: 'header:order-id', backend: stream}".
func WithPolicy(policy string) testcontainers.CustomizeRequestOption {
	item := "-\n  " + strings.ReplaceAll(policy, "\n", "\n  ") + "\n"
	return func(req *testcontainers.GenericContainerRequest) error {
		return testcontainers.WithEnv(map[string]string{policiesVariable: req.Env[policiesVariable] + item})(req)
	}
}

// WithConfigFile gives each sidecar a configuration file of this machine.
// WithPolicy replaces its policies.
func WithConfigFile(path string) testcontainers.CustomizeRequestOption {
	return func(req *testcontainers.GenericContainerRequest) error {
		req.Files = append(req.Files, testcontainers.ContainerFile{HostFilePath: path, ContainerFilePath: configPath, FileMode: readable})
		return testcontainers.WithEnv(map[string]string{"SHARDPROXY_CONFIG": configPath})(req)
	}
}
