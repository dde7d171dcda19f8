package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// GossipOff is Config.Gossip when there is to be none.
const GossipOff = "off"

const (
	amqpPort      = "5672"
	amqpsPort     = "5671"
	adminPort     = "15680"
	gossipPort    = "7946"
	streamPort    = 5552
	streamTLSPort = 5551

	managementPort    = "15672"
	managementTLSPort = "15671"
)

// hostName is also met by no name at all, but not by a number.
var hostName = regexp.MustCompile(`^([\w.-]*[A-Za-z][\w.-]*)?$`)

// splitAddress reads HOST:PORT, where either part may be left out.
func splitAddress(text, defaultPort string) (host, port string, err error) {
	host, port, err = net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), defaultPort
	}
	_, notIP := netip.ParseAddr(host)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil || (notIP != nil && !hostName.MatchString(host)) {
		return "", "", fmt.Errorf("%q is not an address; write HOST:PORT, like 127.0.0.1:%s", text, defaultPort)
	}
	return host, port, nil
}

func localAddress(defaultPort string) parser[string] {
	return fromText(func(text string) (string, error) {
		host, port, err := splitAddress(text, defaultPort)
		return net.JoinHostPort(host, port), err
	})
}

func remoteAddress(defaultPort string) parser[string] {
	return fromText(func(text string) (string, error) {
		host, port, err := splitAddress(text, defaultPort)
		if err == nil && host == "" {
			err = fmt.Errorf("%q lacks a host", text)
		}
		return net.JoinHostPort(host, port), err
	})
}

// These include the words into which YAML tools turn off and on.
var (
	offWords = []string{"off", "false", "no", "none"}
	onWords  = []string{"on", "true", "yes"}
)

func orOff(off string, parse parser[string]) parser[string] {
	return func(v value) (string, error) {
		switch word := folded(v.node.Value); {
		case slices.Contains(offWords, word):
			return off, nil
		case slices.Contains(onWords, word):
			return "", errors.New("takes HOST:PORT or off; leave it out for the default address")
		}
		return parse(v)
	}
}

func (d *draft) setStreamAddresses(v value) (err error) {
	d.StreamAddresses, err = listOf(remoteAddress(strconv.Itoa(d.StreamPort)))(v)
	return err
}

// peerPort assumes that peers gossip on the same port as this sidecar.
func (d *draft) peerPort() string {
	_, port, _ := net.SplitHostPort(d.Gossip)
	return cmp.Or(strings.TrimLeft(port, "0"), gossipPort)
}

func (d *draft) setGossipAdvertise(v value) (err error) {
	d.GossipAdvertise, err = remoteAddress(d.peerPort())(v)
	return err
}

func (d *draft) setJoin(v value) (err error) {
	d.Join, err = listOf(remoteAddress(d.peerPort()))(v)
	return err
}

// CheckListen refuses a sidecar that would relay its apps to itself.
func (c *Config) CheckListen() error {
	host, port, _ := net.SplitHostPort(c.Listen)
	for _, endpoint := range c.Brokers {
		brokerHost, brokerPort, _ := net.SplitHostPort(endpoint.Address)
		listening, dialled := hostIP(host), hostIP(brokerHost)
		sameHost := host == brokerHost || dialled.IsLoopback() && (listening == dialled || listening.IsUnspecified())
		if sameHost && port == brokerPort {
			return &Error{where: "listen", reason: c.Listen + " is also the broker's address; choose another, such as --listen 127.0.0.1:5673"}
		}
	}
	return nil
}

func hostIP(host string) netip.Addr {
	ip, _ := netip.ParseAddr(cmp.Or(map[string]string{"": "0.0.0.0", "localhost": "127.0.0.1"}[host], host))
	return ip
}
