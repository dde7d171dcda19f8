package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// account is a user and a way to learn the current password.
type account struct {
	user     string
	password func() string
}

func fixed(password string) func() string { return func() string { return password } }

// parseURL's errors never quote the text: any part of it may be a password.
func parseURL(v value, plainScheme, example string) (*url.URL, error) {
	text, err := v.text()
	if err != nil {
		return nil, err
	}
	parsed, err := url.Parse(text)
	switch {
	case err == nil && parsed.Scheme != plainScheme && parsed.Scheme != plainScheme+"s":
		return nil, fmt.Errorf("the URL must start with %s:// or %[1]ss://", plainScheme)
	case err != nil || parsed.Hostname() == "" || strings.Contains(parsed.EscapedPath()+parsed.RawQuery+parsed.Fragment, "@"):
		return nil, fmt.Errorf("the URL is not valid; percent-encode any of / ? # %% @ and space in a password or a vhost. An example is %s", example)
	case parsed.RawQuery != "":
		return nil, errors.New("the URL takes no ?parameters; heartbeat and TLS have settings of their own")
	}
	return parsed, nil
}

// A comma parts two URLs only before a scheme, since a password may hold one.
var nextURL = regexp.MustCompile(`(?i)[,;\s]+(amqps?://)`)

func separateURLs(text string) []string {
	return strings.Split(nextURL.ReplaceAllString(strings.TrimRight(text, ", "), "\x00$1"), "\x00")
}

func (d *draft) setBrokers(v value) (err error) {
	d.Brokers, err = parseEach(v.items(separateURLs), d.endpoint)
	if err != nil {
		return err
	}
	for _, endpoint := range d.Brokers {
		if endpoint.TLS != d.Brokers[0].TLS {
			return errors.New("mixes amqp:// and amqps://; use one for all addresses")
		}
		if endpoint.TLS {
			d.StreamPort = streamTLSPort
		}
	}
	return nil
}

func (d *draft) endpoint(v value) (rabbit.Endpoint, error) {
	parsed, err := parseURL(v, "amqp", "amqp://host:5672/%2Fvhost")
	if err != nil {
		return rabbit.Endpoint{}, err
	}
	if parsed.Fragment != "" {
		return rabbit.Endpoint{}, errors.New("write # in the URL as %23")
	}
	endpoint := rabbit.Endpoint{TLS: parsed.Scheme == "amqps", VHost: cmp.Or(strings.TrimPrefix(parsed.Path, "/"), "/")}
	port := amqpPort
	if endpoint.TLS {
		port = amqpsPort
	}
	endpoint.Address, err = remoteAddress(port)(v.at(scalar(parsed.Host)))
	if err != nil {
		return endpoint, errors.New("the URL's host or port is not valid; several brokers need a whole URL each")
	}
	// As in the clients, a later URL does not inherit an earlier one's account.
	own, err := d.account("broker", parsed.User, account{"guest", fixed("guest")})
	endpoint.User, endpoint.Password = own.user, own.password
	return endpoint, err
}

func (d *draft) setManagement(v value) error {
	switch word := folded(v.node.Value); {
	case slices.Contains(offWords, word):
		return nil
	case slices.Contains(onWords, word):
		return errors.New("takes a URL or off; leave it out to use the broker's host")
	}
	parsed, err := parseURL(v, "http", "http://host:15672")
	if err != nil {
		return err
	}
	inherited := account{"guest", fixed("guest")}
	if len(d.Brokers) > 0 {
		inherited = account{d.Brokers[0].User, d.Brokers[0].Password}
	}
	path := strings.TrimSuffix(strings.TrimRight(parsed.EscapedPath(), "/"), "/api")
	return d.addManagement(parsed.Scheme+"://"+parsed.Host+path, parsed.User, inherited)
}

// guessManagement keeps to TLS where the broker's URL does, since the request
// carries the same password.
func (d *draft) guessManagement() error {
	if d.given["management"].given() {
		return nil
	}
	for _, endpoint := range d.Brokers {
		host, port, _ := net.SplitHostPort(endpoint.Address)
		guess := url.URL{Scheme: "http", Host: net.JoinHostPort(host, managementPort)}
		if endpoint.TLS {
			guess = url.URL{Scheme: "https", Host: net.JoinHostPort(host, managementTLSPort)}
		}
		if slices.ContainsFunc(d.Management, func(api ManagementAPI) bool { return api.URL == guess.String() }) {
			continue
		}
		d.ManagementGuessed = true
		if err := d.addManagement(guess.String(), nil, account{endpoint.User, endpoint.Password}); err != nil {
			return err
		}
		if port != amqpPort && port != amqpsPort {
			d.Management[len(d.Management)-1].Suspect = &endpoint
		}
	}
	return nil
}

func (d *draft) addManagement(address string, inURL *url.Userinfo, inherited account) error {
	own, err := d.account("management", inURL, inherited)
	d.Management = append(d.Management, ManagementAPI{URL: address, User: own.user, Password: own.password})
	return err
}

func (d *draft) setAdminPassword() error {
	own, err := d.account("admin", nil, account{})
	d.AdminPassword = own.password
	return err
}

// account combines a URL's credentials with the settings that start with its
// key. Those win, unless the URL comes from a stronger source.
func (d *draft) account(key string, inURL *url.Userinfo, own account) (account, error) {
	urlRank := d.given[key].rank
	password, hasPassword := inURL.Password()
	own.user = cmp.Or(inURL.Username(), own.user)
	if hasPassword {
		own.password = fixed(password)
	}
	var err error
	if user := d.given[key+"_user"]; user.given() && (inURL.Username() == "" || user.rank >= urlRank) {
		own.user, err = user.text()
		if err != nil {
			return own, user.blame(err)
		}
	}
	literal, file := d.given[key+"_password"], d.given[key+"_password_file"]
	counts := func(v value) bool { return v.given() && (!hasPassword || v.rank >= urlRank) }
	switch {
	case counts(literal) && counts(file) && literal.rank == file.rank:
		return own, file.errorf("give this or %s, not both", literal.key)
	case counts(file) && (!counts(literal) || file.rank > literal.rank):
		own.password, err = renewable(d.offline, passwordInFile, file)
	case counts(literal):
		password, err = literal.exactText()
		own.password, err = fixed(password), literal.blame(err)
	}
	return own, err
}

func passwordInFile(contents [][]byte) (string, error) {
	password := strings.TrimRight(strings.TrimPrefix(string(contents[0]), "\ufeff"), "\r\n")
	if password == "" {
		return "", errors.New("the file is empty")
	}
	return password, nil
}
