package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/memberlist"
)

// bindAttempts allows for a free TCP port whose UDP twin is taken.
const bindAttempts = 10

// transport is memberlist's own, but every stream that it opens has a deadline and ends with the pool.
type transport struct {
	*memberlist.NetTransport
	ctx        context.Context
	advertised netip.AddrPort
	// streams has the connections that are memberlist's, and down is closed by Shutdown.
	streams  chan net.Conn
	down     chan struct{}
	shutdown sync.Once
}

func (p *Pool) openTransport(logger *log.Logger) (*transport, error) {
	ctx, cancel := context.WithTimeout(p.ctx, p.config.timing.stream)
	defer cancel()
	bind, err := resolve(ctx, net.DefaultResolver, p.config.Bind, DefaultPort)
	if err != nil {
		return nil, err
	}
	advertise := bind
	if p.config.Advertise != "" {
		advertise, err = resolve(ctx, net.DefaultResolver, p.config.Advertise, 0)
		if err != nil {
			return nil, err
		}
	}
	network, err := bindBoth(bind[0], logger)
	if err != nil {
		return nil, err
	}
	host, port := advertise[0].Addr(), cmp.Or(advertise[0].Port(), uint16(network.GetAutoBindPort()))
	if host.IsUnspecified() {
		ip, _, err := network.FinalAdvertiseAddr("", 0)
		if err != nil || ip.IsUnspecified() {
			return nil, errors.Join(errors.New("name an address by which peers can reach this member"), err, network.Shutdown())
		}
		host, _ = netip.AddrFromSlice(ip)
	}
	return &transport{
		NetTransport: network, ctx: p.ctx, advertised: netip.AddrPortFrom(host.Unmap(), port), streams: make(chan net.Conn), down: make(chan struct{}),
	}, nil
}

func bindBoth(address netip.AddrPort, logger *log.Logger) (*memberlist.NetTransport, error) {
	config := &memberlist.NetTransportConfig{BindAddrs: []string{address.Addr().String()}, BindPort: int(address.Port()), Logger: logger}
	for attempt := 1; ; attempt++ {
		network, err := memberlist.NewNetTransport(config)
		// The library keeps only the text of the cause.
		if err != nil && address.Port() != 0 && strings.HasSuffix(err.Error(), syscall.EADDRINUSE.Error()) {
			return nil, syscall.EADDRINUSE
		}
		if err == nil || address.Port() != 0 || attempt == bindAttempts {
			return network, err
		}
	}
}

func (t *transport) StreamCh() <-chan net.Conn { return t.streams }

func (t *transport) Shutdown() error {
	defer t.shutdown.Do(func() { close(t.down) })
	return t.NetTransport.Shutdown()
}

func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.advertised.Addr().AsSlice(), int(t.advertised.Port()), nil
}

func (t *transport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", to.Addr)
	if err != nil {
		cancel()
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	return boundedConn{Conn: conn, cancel: cancel}, nil
}

// boundedConn is closed when its context ends.
type boundedConn struct {
	net.Conn
	cancel context.CancelFunc
}

func (c boundedConn) Close() error {
	defer c.cancel()
	return c.Conn.Close()
}

// splitAddress reads host, host:port or a bare IPv6 address.
func splitAddress(address string, defaultPort uint16) (string, uint16, error) {
	if _, err := netip.ParseAddr(strings.Trim(address, "[]")); err == nil || address != "" && !strings.Contains(address, ":") {
		return strings.Trim(address, "[]"), defaultPort, nil
	}
	host, digits, err := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(digits, 10, 16)
	if err != nil || portErr != nil {
		return "", 0, fmt.Errorf("gossip address %q is not host or host:port", address)
	}
	return cmp.Or(host, net.IPv4zero.String()), uint16(port), nil
}

// resolve returns at least one address, or an error.
func resolve(ctx context.Context, resolver *net.Resolver, address string, defaultPort uint16) ([]netip.AddrPort, error) {
	host, port, err := splitAddress(address, defaultPort)
	if err != nil {
		return nil, err
	}
	ips, err := resolver.LookupNetIP(ctx, "ip", host)
	resolved := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		resolved[i] = netip.AddrPortFrom(ip.Unmap(), port)
	}
	return resolved, err
}
