package membership

import (
	"bytes"
	"errors"
	"maps"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var quick = timing{probe: 100 * time.Millisecond, sync: 300 * time.Millisecond, rejoin: 300 * time.Millisecond, stream: 2 * time.Second}

// member is a pool whose outgoing UDP and TCP can be cut.
type member struct {
	*Pool
	cut atomic.Pointer[func(address string, packet []byte) bool]
}

type cutTransport struct {
	memberlist.NodeAwareTransport
	member *member
}

func (c cutTransport) isCut(address string, packet []byte) bool {
	cut := c.member.cut.Load()
	return cut != nil && (*cut)(address, packet)
}

func (c cutTransport) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	if c.isCut(to.Addr, packet) {
		return time.Now(), nil
	}
	return c.NodeAwareTransport.WriteToAddress(packet, to)
}

func (c cutTransport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	if c.isCut(to.Addr, nil) {
		return nil, errors.New("cut")
	}
	return c.NodeAwareTransport.DialAddressTimeout(to, timeout)
}

func (m *member) cutWhen(cut func(address string, packet []byte) bool) { m.cut.Store(&cut) }

// crash stops a member without a word to its peers.
func (m *member) crash() {
	m.cutWhen(func(string, []byte) bool { return true })
	m.Leave()
}

func validConfig(name string) Config {
	return Config{Name: name, Bind: "127.0.0.1:0", Key: bytes.Repeat([]byte{1}, KeyBytes), Label: "test", timing: quick}
}

func start(t *testing.T, name string, options ...func(*Config)) *member {
	t.Helper()
	m, config := &member{}, validConfig(name)
	config.Report = func() []byte { return []byte("report of " + name) }
	config.wrap = func(inner memberlist.NodeAwareTransport) memberlist.NodeAwareTransport { return cutTransport{inner, m} }
	for _, option := range options {
		option(&config)
	}
	var err error
	if m.Pool, err = Start(config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(m.Leave)
	m.SetState([]byte(name))
	return m
}

func seededBy(m *member) func(*Config) {
	return func(c *Config) { c.Seeds = func() []string { return []string{m.Address()} } }
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting until " + what)
		}
	}
}

// awaitPool waits until the members see just each other, with their latest states.
func awaitPool(t *testing.T, members ...*member) {
	t.Helper()
	want := map[string][]byte{}
	for _, m := range members {
		want[m.config.Name] = m.States()[m.config.Name]
	}
	eventually(t, "the pool is "+strings.Join(slices.Sorted(maps.Keys(want)), ","), func() bool {
		return !slices.ContainsFunc(members, func(m *member) bool { return !maps.EqualFunc(m.States(), want, bytes.Equal) })
	})
}
