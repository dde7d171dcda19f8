package management

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// standardPort relays port 15672 of a host of the test's own to a URL, and
// returns a broker URL on that host.
func standardPort(t *testing.T, vhost *rig.VHost, user rig.User, target string) (*rig.Relay, string) {
	relay := rig.NewRelayOnPort(t, 15672, strings.TrimPrefix(target, "http://"))
	return relay, rig.URL(relay.Host(), user, vhost.Name)
}

func (c *Client) age() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.found.at = c.found.at.Add(-probeMemory)
}

func expectUnreachable(t *testing.T, c *Client, why string) {
	t.Helper()
	if c.IfReachable(t.Context()) != nil || !strings.Contains(c.WhyUnreachable(), why) || strings.Contains(c.WhyUnreachable(), "hunter2") {
		t.Errorf("want it unreachable for %q, got %q", why, c.WhyUnreachable())
	}
}

func TestOffIsNeverReachableAndAGivenURLAlways(t *testing.T) {
	expectUnreachable(t, client(t, "--broker", "amqp://h", "--management", "off"), "management is off")
	given := client(t, "--broker", "amqp://h", "--management", "http://"+rig.FreeAddress(t))
	equal(t, "a given URL", given.IfReachable(t.Context()), given)
}

func TestTheAPIIsFoundAtTheBrokersHost(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	relay, broker := standardPort(t, vhost, vhost.Broker.Admin, vhost.Broker.ManagementURL)
	c := client(t, "--broker", broker)
	relay.Refuse()
	expectUnreachable(t, c, "http://"+relay.Addr())
	relay.Heal()
	expectUnreachable(t, c, "http://"+relay.Addr())
	equal(t, "probes", relay.Accepted(), 1)

	c.age()
	equal(t, "once the answer is old", c.IfReachable(t.Context()), c)
	exchange, err := c.Exchange(t.Context(), vhost.Name, "amq.topic")
	rig.Check(t, "ask", err)
	equal(t, "type", exchange.Type, "topic")

	relay.Refuse()
	if _, err := c.Policies(t.Context(), vhost.Name); err == nil {
		t.Error("an API that is down gave no error")
	}
	expectUnreachable(t, c, "http://"+relay.Addr())
}

func TestAnAccountWithoutTheTagFindsNoAPI(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	user := vhost.NewUser(t, ".*", ".*", ".*")
	user.Password = "hunter2"
	rig.Check(t, "drop the tag", rig.Done(vhost.Management.PutUser(user.Name, rabbithole.UserSettings{Password: user.Password}))) //nolint:bodyclose // Done closes it.
	_, broker := standardPort(t, vhost, user, vhost.Broker.ManagementURL)
	expectUnreachable(t, client(t, "--broker", broker), "needs the tag management")
	other := client(t, "--broker", broker, "--management-user", vhost.Broker.Admin.Name, "--management-password", vhost.Broker.Admin.Password)
	equal(t, "with another account", other.IfReachable(t.Context()), other)
}

func TestSilentHostsCostOneShortProbe(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	first, firstURL := standardPort(t, vhost, vhost.Broker.Admin, vhost.Broker.ManagementURL)
	second, secondURL := standardPort(t, vhost, vhost.Broker.Admin, vhost.Broker.ManagementURL)
	first.Silence()
	second.Silence()
	c, began := client(t, "--broker", firstURL, "--broker", secondURL), time.Now()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	equal(t, "for a caller that has left", c.IfReachable(cancelled), (*Client)(nil))
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() { expectUnreachable(t, c, "no answer within 2s; nor at http://"+second.Addr()) })
	}
	callers.Wait()
	if took := time.Since(began); took >= 2*probeTimeout {
		t.Errorf("it took %s", took)
	}
	equal(t, "probes", []int{first.Accepted(), second.Accepted()}, []int{1, 1})
}

func TestItStaysWithAHostThatWorks(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	first, firstURL := standardPort(t, vhost, vhost.Broker.Admin, vhost.Broker.ManagementURL)
	second, secondURL := standardPort(t, vhost, vhost.Broker.Admin, vhost.Broker.ManagementURL)
	c := client(t, "--broker", firstURL, "--broker", secondURL)
	expectHost := func(want *rig.Relay) {
		t.Helper()
		equal(t, "reachable", c.IfReachable(t.Context()), c)
		_, err := c.Policies(t.Context(), vhost.Name)
		rig.Check(t, "ask", err)
		equal(t, "host", c.api().URL, "http://"+want.Addr())
	}
	first.Refuse()
	expectHost(second)
	first.Heal()
	c.age()
	expectHost(second)
	second.Refuse()
	expectHost(first)
}

func TestOtherServersAreNotTakenForTheAPIOrFollowed(t *testing.T) {
	vhost, user := &rig.VHost{Name: "/"}, rig.User{Name: "u", Password: "hunter2"}
	var strays atomic.Int32
	elsewhere := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		strays.Add(1)
		_, _ = io.WriteString(w, "{}")
	}))
	defer elsewhere.Close()
	redirecting := httptest.NewServer(http.RedirectHandler(elsewhere.URL, http.StatusFound))
	defer redirecting.Close()

	_, broker := standardPort(t, vhost, user, redirecting.URL)
	expectUnreachable(t, client(t, "--broker", broker), "302")
	_, err := client(t, "--broker", broker, "--management", redirecting.URL).IsAdministrator(t.Context())
	if err == nil || !strings.Contains(err.Error(), "redirect") || strays.Load() > 0 {
		t.Errorf("%d requests followed the redirect: %v", strays.Load(), err)
	}
	_, broker = standardPort(t, vhost, user, elsewhere.URL)
	expectUnreachable(t, client(t, "--broker", broker), "not RabbitMQ's")
}

func TestABrokerWithTLSIsNotAskedWithout(t *testing.T) {
	var requests atomic.Int32
	untrusted := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) }))
	defer untrusted.Close()
	relay := rig.NewRelayOnPort(t, 15671, untrusted.Listener.Addr().String())
	c := client(t, "--broker", "amqps://u:hunter2@"+relay.Host())
	expectUnreachable(t, c, "https://"+relay.Addr()+` as user "u": tls: failed to verify certificate`)
	equal(t, "requests, and URLs to try", []int{int(requests.Load()), len(c.cfg.Management)}, []int{0, 1})
}

func TestAnotherBrokersAPIOnTheSameHostIsRefused(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"name": "rabbit@other"}`)
	}))
	defer other.Close()
	foreign, _ := standardPort(t, vhost, vhost.Broker.Admin, other.URL)
	expectUnreachable(t, client(t, "--broker", vhost.URLAt(foreign.Beside(t, vhost.Broker.Address).Addr())), `belongs to cluster "rabbit@other"`)

	// The least of accounts may make the check.
	user := vhost.NewUser(t, "", "", "")
	own, _ := standardPort(t, vhost, user, vhost.Broker.ManagementURL)
	link := own.Beside(t, vhost.Broker.Address)
	c := client(t, "--broker", rig.URL(link.Addr(), user, vhost.Name))
	for range 2 {
		if c.age(); c.IfReachable(t.Context()) == nil {
			t.Error(c.WhyUnreachable())
		}
	}
	equal(t, "connections to the broker", link.Accepted(), 1)
}
