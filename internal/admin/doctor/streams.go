package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// balancerDials is how often each of stream_addresses is tried, to meet every node behind it.
const balancerDials = 12

const noStreams = "so no queue can be sharded on any backend: the control log is a stream"

// checkRelease goes by what the broker says of itself, since declaring a stream would change it.
func (v *visit) checkRelease(product, version string) {
	switch release := rabbit.ParseVersion(version); {
	case product != "RabbitMQ" || release == rabbit.Version{}:
		v.find(Warning, "no-streams", "", fmt.Sprintf("cannot tell whether the broker (%q, version %q) has RabbitMQ's streams, and the control log is one", product, version),
			"use RabbitMQ 3.13 or later")
	case !release.AtLeast(3, 9):
		v.find(Fault, "no-streams", "", fmt.Sprintf("RabbitMQ %s has no streams, %s", version, noStreams), "upgrade to RabbitMQ 3.13 or later")
	}
}

// checkStreamFlag is for a broker that was upgraded from a release without streams.
func (v *visit) checkStreamFlag(ctx context.Context) error {
	if v.api == nil || !v.administrator {
		return nil
	}
	disabled, err := v.api.IsFeatureDisabled(ctx, "stream_queue")
	if disabled {
		v.find(Fault, "no-streams", "", "the broker's feature flag for streams is off, "+noStreams, "rabbitmqctl enable_feature_flag stream_queue")
	}
	return err
}

func (v *visit) usesStreams() bool {
	return slices.ContainsFunc(v.cfg.Policies, func(p routing.Policy) bool { return p.Backend.Traits().Positions && p.AppliesTo(v.vhost) }) ||
		slices.ContainsFunc(v.subjects, func(s *subject) bool { return s.layout.Generation.Traits().Positions })
}

func (v *visit) streamAddresses() []string {
	if len(v.cfg.StreamAddresses) > 0 {
		return slices.Repeat(v.cfg.StreamAddresses, balancerDials)
	}
	var addresses []string
	for _, endpoint := range v.cfg.Brokers {
		host, _, _ := net.SplitHostPort(endpoint.Address)
		addresses = append(addresses, net.JoinHostPort(host, strconv.Itoa(v.cfg.StreamPort)))
	}
	return addresses
}

func (v *visit) openStream(ctx context.Context, address string) (*streamwire.Conn, error) {
	endpoint, dialer := v.cfg.Brokers[0], v.cfg.Dialer()
	ctx, cancel := context.WithTimeout(ctx, rabbit.DialTimeout)
	defer cancel()
	socket, err := dialer.Socket(ctx, address, endpoint.TLS)
	if err != nil {
		return nil, err
	}
	return streamwire.Open(ctx, socket, streamwire.Login{
		User: endpoint.User, Password: endpoint.Password(), VHost: v.vhost, Name: dialer.Name + " doctor", Heartbeat: rabbit.DialTimeout,
	})
}

func (v *visit) checkStreams(ctx context.Context) error {
	if !v.usesStreams() {
		return nil
	}
	var first *streamwire.Conn
	var reached []string
	failures := map[string]error{}
	for _, address := range v.streamAddresses() {
		if failures[address] != nil {
			continue
		}
		conn, err := v.openStream(ctx, address)
		if err != nil {
			failures[address] = err
			continue
		}
		reached = append(reached, conn.Node)
		if first == nil {
			first = conn
		} else {
			conn.Close()
		}
	}
	for _, address := range v.streamAddresses() {
		if err := failures[address]; err != nil {
			v.find(faultIf(first == nil), "stream-unreachable", "", fmt.Sprintf("the stream protocol does not answer at %s: %v", address, err),
				"rabbitmq-plugins enable rabbitmq_stream, and check `stream_port` or `stream_addresses`")
		}
	}
	if first == nil {
		return nil
	}
	defer first.Close()
	leaders, err := v.leaders(ctx, first)
	v.checkAdvertised(ctx, slices.Concat(reached, leaders), reached)
	return err
}

func faultIf(grave bool) Severity {
	if grave {
		return Fault
	}
	return Warning
}

// leaders lists the advertised addresses of the nodes that write our partitions.
func (v *visit) leaders(ctx context.Context, conn *streamwire.Conn) ([]string, error) {
	var leaders []string
	for _, s := range v.subjects {
		if !s.logged || !s.layout.Generation.Traits().Positions {
			continue
		}
		for _, partition := range s.layout.Generation.ShardNames() {
			leader, _, err := conn.Members(ctx, partition)
			if err != nil {
				return leaders, fmt.Errorf("stream %q: %w", partition, err)
			}
			leaders = append(leaders, leader)
		}
	}
	return leaders, nil
}

// checkAdvertised dials the nodes as they name themselves. That matters less for
// those that a configured address leads to.
func (v *visit) checkAdvertised(ctx context.Context, nodes, reached []string) {
	slices.Sort(nodes)
	for _, node := range slices.Compact(nodes) {
		known := slices.Contains(reached, node)
		err := errors.New("none of `stream_addresses` leads there")
		if len(v.cfg.StreamAddresses) == 0 {
			var conn *streamwire.Conn
			conn, err = v.openStream(ctx, node)
			if err == nil {
				conn.Close()
				continue
			}
		} else if known {
			continue
		}
		v.find(faultIf(!known), "stream-host-unreachable", "", fmt.Sprintf("a node advertises its streams at %s, which cannot be reached: %v", node, err),
			"set stream.advertised_host and stream.advertised_port on that node, or list a way to every node in `stream_addresses`")
	}
}
