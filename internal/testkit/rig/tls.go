package rig

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"path/filepath"
	"time"
)

// Authority is a certificate authority for one test.
type Authority struct {
	// File holds its certificate as PEM.
	File string

	dir  string
	root tls.Certificate
}

// Certificate is good for a client, and for a server on loopback.
type Certificate struct {
	CertFile, KeyFile string
	Pair              tls.Certificate
}

// NewAuthority makes an authority that no broker trusts.
func NewAuthority(t T) *Authority {
	t.Helper()
	return newAuthority(t, TempDir(t))
}

func newAuthority(t T, dir string) *Authority {
	t.Helper()
	a := &Authority{dir: dir}
	root := a.sign(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: randomName("authority")},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	a.File, a.root = root.CertFile, root.Pair
	return a
}

// Issue signs a certificate with that common name.
func (a *Authority) Issue(t T, commonName string) Certificate {
	t.Helper()
	return a.sign(t, &x509.Certificate{
		Subject:     pkix.Name{CommonName: commonName},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
}

// ClientConfig trusts the authority, and presents the certificates given.
func (a *Authority) ClientConfig(certificates ...Certificate) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "localhost"}
	config.RootCAs.AddCert(a.root.Leaf)
	for _, certificate := range certificates {
		config.Certificates = append(config.Certificates, certificate.Pair)
	}
	return config
}

func (a *Authority) sign(t T, template *x509.Certificate) Certificate {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, "make a key", err)
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	parent, parentKey := a.root.Leaf, a.root.PrivateKey
	if template.IsCA {
		parent, parentKey = template, key
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	Check(t, "sign a certificate", err)
	encodedKey, err := x509.MarshalPKCS8PrivateKey(key)
	Check(t, "encode a key", err)

	stem := filepath.Join(a.dir, randomName("tls"))
	c := Certificate{
		CertFile: writeFile(t, stem+".crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed}))),
		KeyFile:  writeFile(t, stem+".key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: encodedKey}))),
	}
	c.Pair, err = tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
	Check(t, "load a certificate", err)
	return c
}
