package membership

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"math/big"
	"net"
	"time"
)

// Members also connect to each other directly, on the gossip port. Those connections use TLS,
// with one certificate that every member derives from the pool's key and demands of the other end.

const (
	// tlsHandshake is the first byte of a TLS connection. Those of memberlist start with its label.
	tlsHandshake = 0x16
	// directName is the name in the certificate. A new protocol takes a new one.
	directName = "direct-1.shardproxy.invalid"
)

func directTLS(key []byte) (*tls.Config, error) {
	seed, err := hkdf.Key(sha256.New, key, nil, directName, ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	template := &x509.Certificate{
		DNSNames: []string{directName}, NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC),
		// With a fixed serial number, all members make the same bytes.
		SerialNumber: big.NewInt(1),
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(encoded)
	if err != nil {
		return nil, err
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{encoded}, PrivateKey: private}}, MinVersion: tls.VersionTLS13,
		RootCAs: trusted, ServerName: directName, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert, SessionTicketsDisabled: true,
	}, nil
}

// Dial connects to a member's Config.Serve. Only a member of this pool can be at the other end.
func (p *Pool) Dial(ctx context.Context, member string) (net.Conn, error) {
	p.mu.Lock()
	peer := p.peersByName()[member]
	p.mu.Unlock()
	if peer == nil {
		return nil, fmt.Errorf("%s is not in the pool", member)
	}
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: p.config.timing.stream}, Config: p.direct}
	return dialer.DialContext(ctx, "tcp", peer.node.Address())
}

// sortStreams gives memberlist its own connections, and serves the others. It lasts until
// the transport has shut down, since that waits for every connection to be taken.
func (p *Pool) sortStreams(t *transport) {
	for {
		select {
		case conn := <-t.NetTransport.StreamCh():
			go p.sortStream(t, conn)
		case <-t.down:
			return
		}
	}
}

func (p *Pool) sortStream(t *transport, raw net.Conn) {
	closeWithPool := context.AfterFunc(p.ctx, func() { _ = raw.Close() })
	defer closeWithPool()
	conn := peekedConn{raw, bufio.NewReader(raw)}
	_ = conn.SetDeadline(time.Now().Add(p.config.timing.stream))
	first, err := conn.buffered.Peek(1)
	if err == nil && first[0] != tlsHandshake {
		select {
		case t.streams <- conn:
			return
		case <-p.ctx.Done():
		}
	}
	defer conn.Close()
	if err != nil || p.config.Serve == nil {
		return
	}
	secured := tls.Server(conn, p.direct)
	if err := secured.HandshakeContext(p.ctx); err != nil {
		p.config.Logger.Debug("a direct connection was refused", "from", raw.RemoteAddr().String(), "error", err)
		return
	}
	_ = conn.SetDeadline(time.Time{})
	p.config.Serve(secured)
}

// peekedConn reads first what was peeked at.
type peekedConn struct {
	net.Conn
	buffered *bufio.Reader
}

func (c peekedConn) Read(into []byte) (int, error) { return c.buffered.Read(into) }
