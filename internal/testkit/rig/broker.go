package rig

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// The variables that name a broker which is already running.
const (
	urlVariable        = "RABBITMQ_TEST_URL"
	managementVariable = "RABBITMQ_TEST_MANAGEMENT"
	streamPortVariable = "RABBITMQ_TEST_STREAM_PORT"
)

// User is an account on a broker.
type User struct{ Name, Password string }

// Broker is a running RabbitMQ node with the stream and management plugins.
type Broker struct {
	// Address is host:port for AMQP 0-9-1.
	Address       string
	ManagementURL string
	StreamPort    int
	// Admin is an administrator.
	Admin      User
	Management *rabbithole.Client

	version string
}

var shared struct {
	sync.Mutex
	broker *Broker
}

// Shared returns the broker that RABBITMQ_TEST_URL names, or else one that is
// started once for this process. Others use it too: never stop or alarm it.
func Shared(t T) *Broker {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	switch {
	case shared.broker != nil:
	case os.Getenv(urlVariable) != "":
		shared.broker = namedBroker(t)
	default:
		shared.broker = StartNode(sharedBy(t), Options{}).Broker
	}
	return shared.broker
}

func namedBroker(t T) *Broker {
	t.Helper()
	uri, err := amqp.ParseURI(os.Getenv(urlVariable))
	Check(t, urlVariable, err)
	streamPort, err := strconv.Atoi(cmp.Or(os.Getenv(streamPortVariable), "5552"))
	Check(t, streamPortVariable, err)
	b := &Broker{
		Address:       net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)),
		ManagementURL: cmp.Or(os.Getenv(managementVariable), "http://"+net.JoinHostPort(uri.Host, "15672")),
		StreamPort:    streamPort,
		Admin:         User{uri.Username, uri.Password},
	}
	Check(t, "reach the management API at "+b.ManagementURL, b.attach())
	return b
}

// attach connects the management client and learns the version.
func (b *Broker) attach() error {
	// Idle connections would look like leaks to goleak.
	transport := &http.Transport{DisableKeepAlives: true}
	client, err := rabbithole.NewTLSClient(b.ManagementURL, b.Admin.Name, b.Admin.Password, transport)
	if err != nil {
		return err
	}
	client.SetTimeout(Patience)
	overview, err := client.Overview()
	if err != nil {
		return err
	}
	b.Management, b.version = client, overview.RabbitMQVersion
	return nil
}

// Version is the broker's own, such as "4.2.5".
func (b *Broker) Version() string { return b.version }

// AtLeast reports whether the broker is this release or a later one.
func (b *Broker) AtLeast(major, minor, patch int) bool {
	own := make([]int, 3)
	_, _ = fmt.Sscanf(b.version, "%d.%d.%d", &own[0], &own[1], &own[2])
	return slices.Compare(own, []int{major, minor, patch}) >= 0
}

// Environment returns the variables that make Shared find this broker.
func (b *Broker) Environment() []string {
	return []string{
		urlVariable + "=" + URL(b.Address, b.Admin, "/"),
		managementVariable + "=" + b.ManagementURL,
		streamPortVariable + "=" + strconv.Itoa(b.StreamPort),
	}
}

// VHost is a virtual host that is deleted when its test ends.
type VHost struct {
	Name       string
	Broker     *Broker
	Management *rabbithole.Client
}

// NewVHost makes a vhost with a random name.
func (b *Broker) NewVHost(t T) *VHost {
	t.Helper()
	return b.NewNamedVHost(t, randomName("test"))
}

// NewNamedVHost makes a vhost of that name. It fails when one exists, so that
// it never deletes what somebody else made.
func (b *Broker) NewNamedVHost(t T, name string) *VHost {
	t.Helper()
	if _, err := b.Management.GetVhost(name); err == nil {
		t.Fatalf("vhost %q exists already", name)
	}
	Check(t, "make a vhost", Done(b.Management.PutVhost(name, rabbithole.VhostSettings{})))
	// A test may have stopped its own broker by then.
	t.Cleanup(func() { _ = Done(b.Management.DeleteVhost(name)) })
	v := &VHost{Name: name, Broker: b, Management: b.Management}
	v.Grant(t, b.Admin, ".*", ".*", ".*")
	return v
}

// On returns the same vhost as reached through another node of its cluster.
func (v *VHost) On(node *Node) *VHost {
	return &VHost{Name: v.Name, Broker: node.Broker, Management: node.Management}
}

// URL reaches the vhost as the administrator.
func (v *VHost) URL() string { return v.URLAt(v.Broker.Address) }

// URLAt is URL with another address, such as a relay's.
func (v *VHost) URLAt(address string) string { return URL(address, v.Broker.Admin, v.Name) }

// URLAs is URL with another account.
func (v *VHost) URLAs(user User) string { return URL(v.Broker.Address, user, v.Name) }

// StreamPort is the stream protocol's port.
func (v *VHost) StreamPort() int { return v.Broker.StreamPort }

// Dial connects straight to the broker until the test ends.
func (v *VHost) Dial(t T) *amqp.Connection {
	t.Helper()
	return Dial(t, v.URL())
}

// Dialer is a sidecar's way to the vhost, as the administrator.
func (v *VHost) Dialer() *rabbit.Dialer {
	admin := v.Broker.Admin
	endpoint := rabbit.Endpoint{
		Address: v.Broker.Address, User: admin.Name, Password: func() string { return admin.Password }, VHost: v.Name,
	}
	return &rabbit.Dialer{Endpoints: []rabbit.Endpoint{endpoint}, Heartbeat: 2 * time.Second, Name: "shardproxy test"}
}

// NewUser makes an account with these permission patterns in the vhost.
func (v *VHost) NewUser(t T, configure, write, read string) User {
	t.Helper()
	user := User{randomName("user"), randomName("password")}
	settings := rabbithole.UserSettings{Password: user.Password, Tags: rabbithole.UserTags{"management"}}
	Check(t, "make a user", Done(v.Management.PutUser(user.Name, settings)))
	t.Cleanup(func() { _ = Done(v.Management.DeleteUser(user.Name)) })
	v.Grant(t, user, configure, write, read)
	return user
}

// Grant replaces a user's permission patterns in the vhost.
func (v *VHost) Grant(t T, user User, configure, write, read string) {
	t.Helper()
	permissions := rabbithole.Permissions{Configure: configure, Write: write, Read: read}
	Check(t, "set permissions", Done(v.Management.UpdatePermissionsIn(v.Name, user.Name, permissions)))
}

// URL builds an amqp:// URL.
func URL(address string, user User, vhost string) string {
	if vhost == "/" {
		vhost = ""
	}
	return "amqp://" + url.UserPassword(user.Name, user.Password).String() + "@" + address + "/" + url.PathEscape(vhost)
}

// Dial connects to a URL until the test ends.
func Dial(t T, url string) *amqp.Connection {
	t.Helper()
	connection, err := amqp.Dial(url)
	Check(t, "connect", err)
	t.Cleanup(func() { _ = connection.CloseDeadline(time.Now().Add(2 * time.Second)) })
	return connection
}

// Channel opens a channel.
func Channel(t T, connection *amqp.Connection) *amqp.Channel {
	t.Helper()
	channel, err := connection.Channel()
	Check(t, "open a channel", err)
	return channel
}

// Done closes the response of a management call and returns its error.
func Done(response *http.Response, err error) error {
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func randomName(kind string) string { return kind + "-" + strings.ToLower(rand.Text()[:10]) }
