package config

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"strings"
)

// keyPair follows the certificate of prefix_cert and prefix_key, if any.
func (d *draft) keyPair(prefix string) (func() []tls.Certificate, error) {
	cert, key := d.given[prefix+"_cert"], d.given[prefix+"_key"]
	switch {
	case !cert.given() && !key.given():
		return func() []tls.Certificate { return nil }, nil
	case !key.given():
		return nil, cert.errorf("needs %s_key too", prefix)
	case !cert.given():
		return nil, key.errorf("needs %s_cert too", prefix)
	}
	return renewable(d.offline, func(contents [][]byte) ([]tls.Certificate, error) {
		pair, err := tls.X509KeyPair(contents[0], contents[1])
		return []tls.Certificate{pair}, err
	}, cert, key)
}

func (d *draft) authorities(file value) (func() *x509.CertPool, error) {
	if !file.given() {
		return func() *x509.CertPool { return nil }, nil
	}
	return renewable(d.offline, func(contents [][]byte) (*x509.CertPool, error) {
		pool := x509.NewCertPool()
		if !pool.AppendCertsFromPEM(contents[0]) {
			return nil, errors.New("the file holds no PEM certificate")
		}
		return pool, nil
	}, file)
}

func (d *draft) setListenTLS() error {
	clientCA := d.given["listen_tls_client_ca"]
	certificates, err := d.keyPair("listen_tls")
	if err != nil {
		return err
	}
	if !d.given["listen_tls_cert"].given() {
		if clientCA.given() {
			return clientCA.errorf("needs listen_tls_cert and listen_tls_key too")
		}
		return nil
	}
	authorities, err := d.authorities(clientCA)
	clientAuth := tls.NoClientCert
	if clientCA.given() {
		clientAuth = tls.RequireAndVerifyClientCert
	}
	d.ListenTLS = &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{MinVersion: tls.VersionTLS12, Certificates: certificates(), ClientAuth: clientAuth, ClientCAs: authorities()}, nil
	}}
	return err
}

func (d *draft) setBrokerTLS() error {
	if err := d.refuseIdleTLS(); err != nil {
		return err
	}
	certificates, err := d.keyPair("broker_tls")
	if err != nil {
		return err
	}
	authorities, err := d.authorities(d.given["broker_tls_ca"])
	if err != nil {
		return err
	}
	var serverName string
	if name := d.given["broker_tls_server_name"]; name.given() {
		serverName, err = name.text()
		if err != nil {
			return name.blame(err)
		}
	}
	d.BrokerTLS = func(host string) (*tls.Config, error) {
		return &tls.Config{MinVersion: tls.VersionTLS12, ServerName: cmp.Or(serverName, host), RootCAs: authorities(), Certificates: certificates()}, nil
	}
	return nil
}

// refuseIdleTLS keeps anyone from taking a plain connection for a secured one.
func (d *draft) refuseIdleTLS() error {
	if len(d.Brokers) == 0 || d.Brokers[0].TLS || len(d.Management) > 0 && strings.HasPrefix(d.Management[0].URL, "https:") {
		return nil
	}
	for _, s := range brokerSettings {
		if v := d.given[s.key]; strings.HasPrefix(s.key, "broker_tls_") && v.given() && v.rank >= d.given["broker"].rank {
			return v.errorf("has no effect, since the broker's URL does not start with amqps://")
		}
	}
	return nil
}
