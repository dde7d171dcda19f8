package membership

import (
	"bytes"
	"context"
	"log"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/miekg/dns"
)

func TestStatesOfAnySizeSpreadWithoutRepair(t *testing.T) {
	t.Parallel()
	noRepair := func(c *Config) { c.timing.probe, c.timing.sync, c.timing.rejoin = time.Hour, time.Hour, time.Hour }
	a := start(t, "a", noRepair)
	b := start(t, "b", noRepair, seededBy(a))
	awaitPool(t, a, b)
	held := b.States()["b"]
	for _, size := range []int{1000, 1200, MaxStateBytes, 0} {
		<-b.Changed()
		a.SetState(make([]byte, size))
		awaitPool(t, a, b)
	}
	if a.SetState(make([]byte, MaxStateBytes+1)); len(a.States()["a"]) != 0 {
		t.Error("a state past the limit was taken")
	}
	if b.SetState([]byte("b")); &b.States()["b"][0] != &held[0] {
		t.Error("an unchanged state is a new slice")
	}
}

func TestALostStateIsRepaired(t *testing.T) {
	t.Parallel()
	for name, slow := range map[string]func(*Config){
		"by probes": func(c *Config) { c.timing.sync = time.Hour },
		"by syncs":  func(c *Config) { c.timing.probe = time.Hour },
	} {
		t.Run(name, func(t *testing.T) {
			a := start(t, "a", slow)
			b := start(t, "b", slow, seededBy(a))
			awaitPool(t, a, b)
			var dropped atomic.Int32
			a.cutWhen(func(_ string, packet []byte) bool { return len(packet) > 1000 && dropped.Add(1) <= 2 })
			a.SetState(make([]byte, 1000))
			awaitPool(t, a, b)
			if dropped.Load() < 3 {
				t.Error("nothing was lost")
			}
		})
	}
}

func TestMembersGoAndComeBackUnderAnyNameOrAddress(t *testing.T) {
	t.Parallel()
	a := start(t, "a")
	b := start(t, "b", seededBy(a))
	awaitPool(t, a, b)
	b.SetState([]byte("a later version"))
	awaitPool(t, a, b)
	b.crash()
	moved := start(t, "b", seededBy(a))
	awaitPool(t, a, moved)
	moved.crash()
	awaitPool(t, a)
	renamed := start(t, "c", func(c *Config) { c.Bind = moved.Address() })
	awaitPool(t, a, renamed)
	renamed.Leave()
	awaitPool(t, a)
}

func TestLeavingNeedsNoFailureDetection(t *testing.T) {
	t.Parallel()
	a := start(t, "a", func(c *Config) { c.timing.probe = time.Hour })
	b := start(t, "b", seededBy(a))
	awaitPool(t, a, b)
	b.Leave()
	awaitPool(t, a)
}

func TestVerdictsAfterLeavingAreIgnored(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	a := start(t, "a", func(c *Config) { c.Logger = slog.New(slog.NewTextHandler(&out, nil)) })
	a.Leave()
	hooks{a.Pool}.NotifyLeave(&memberlist.Node{Name: newID("b")})
	if strings.Contains(out.String(), "member gone") {
		t.Errorf("logged %q", &out)
	}
}

func TestSplitPoolsReunite(t *testing.T) {
	t.Parallel()
	// A side of one is what the others see of a frozen process.
	for _, side := range []int{1, 2} {
		all := []*member{start(t, "a")}
		var seeded atomic.Bool
		for _, name := range []string{"b", "c", "d"} {
			seed := all[0].Address()
			all = append(all, start(t, name, func(c *Config) {
				c.Seeds = func() []string { return map[bool][]string{false: {seed}}[seeded.Load()] }
			}))
		}
		awaitPool(t, all...)
		seeded.Store(true)
		left, right := all[:side], all[side:]
		for i, m := range all {
			m.cutWhen(func(address string, _ []byte) bool {
				return slices.ContainsFunc(left, func(o *member) bool { return o.Address() == address }) != (i < side)
			})
			m.SetState([]byte("cut " + strconv.Itoa(i)))
		}
		awaitPool(t, left...)
		awaitPool(t, right...)
		// The cut has to outlast memberlist's own memory of the dead.
		time.Sleep(4 * quick.sync)
		for _, m := range all {
			m.cut.Store(nil)
		}
		awaitPool(t, all...)
	}
}

func TestStrangersOnARecycledAddressNeverMerge(t *testing.T) {
	for name, differ := range map[string]func(*Config){
		"key":   func(c *Config) { c.Key = make([]byte, KeyBytes) },
		"label": func(c *Config) { c.Label = "other" },
	} {
		t.Run(name, func(t *testing.T) {
			a := start(t, "a")
			b := start(t, "b", seededBy(a))
			awaitPool(t, a, b)
			b.crash()
			stranger := start(t, "stranger", differ, seededBy(a), func(c *Config) { c.Bind = b.Address() })
			for _, pair := range [][2]*member{{a, stranger}, {stranger, a}} {
				if _, err := pair[0].list.Join([]string{pair[1].Address()}); err == nil {
					t.Error("a join succeeded")
				}
			}
			awaitPool(t, a)
			awaitPool(t, stranger)
		})
	}
}

func TestJoinNamesAreResolvedAgainAndAgain(t *testing.T) {
	t.Parallel()
	socket, err := new(net.ListenConfig).ListenPacket(t.Context(), "udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var answer atomic.Pointer[net.IP]
	var queries, deadDials atomic.Int32
	server := &dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Authoritative = true
		if ip, q := answer.Load(), query.Question[0]; ip == nil {
			reply.Rcode = dns.RcodeNameError
		} else if q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: *ip}}
		}
		queries.Add(1)
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()
	t.Cleanup(func() { _ = server.Shutdown() })

	a := start(t, "a")
	_, port, _ := net.SplitHostPort(a.Address())
	byName := func(c *Config) {
		c.Join = []string{"pool.test.:" + port}
		c.Resolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "udp", socket.LocalAddr().String())
		}}
	}
	b, c := start(t, "b", byName), start(t, "c", byName)
	b.cutWhen(func(address string, _ []byte) bool {
		if address == "127.0.0.2:"+port {
			deadDials.Add(1)
		}
		return false
	})
	eventually(t, "the name was refused", func() bool { return queries.Load() > 8 })
	answer.Store(new(net.IPv4(127, 0, 0, 2)))
	eventually(t, "the dead address was tried", func() bool { return deadDials.Load() > 1 })
	awaitPool(t, b)
	answer.Store(new(net.IPv4(127, 0, 0, 1)))
	awaitPool(t, a, b, c)
}

func TestRejoinTriesTheSeedsNow(t *testing.T) {
	t.Parallel()
	a := start(t, "a")
	var asked atomic.Int32
	b := start(t, "b", func(c *Config) {
		c.timing.rejoin = time.Hour
		c.Seeds = func() []string { return []string{a.Address()}[:min(1, asked.Add(1)-1)] }
	})
	b.Rejoin()
	awaitPool(t, a, b)
}

func TestEveryAddressGetsItsTurn(t *testing.T) {
	var addresses, all, due []string
	for i := range 3 * maxJoinsAtOnce {
		addresses = append(addresses, strconv.Itoa(i))
	}
	var tried map[string]int
	for round := 1; round <= 3; round++ {
		due, tried = nextToTry(slices.Clone(addresses), tried, round)
		all = append(all, due...)
	}
	if !slices.Equal(all, addresses) {
		t.Errorf("tried %v", all)
	}
}

func TestCollectLeavesOutThoseThatDoNotAnswer(t *testing.T) {
	t.Parallel()
	calm := func(c *Config) { c.timing.probe = time.Second }
	a := start(t, "a", calm)
	b := start(t, "b", calm, seededBy(a))
	stuck := start(t, "stuck", calm, seededBy(a), func(c *Config) { c.Report = func() []byte { <-t.Context().Done(); return nil } })
	huge := start(t, "huge", calm, seededBy(a), func(c *Config) { c.Report = func() []byte { return make([]byte, MaxReportBytes+1) } })
	awaitPool(t, a, b, stuck, huge)
	if got := a.Collect(t.Context()); len(got) != 2 || string(got["a"]) != "report of a" || string(got["b"]) != "report of b" {
		t.Errorf("collected %.40q", got)
	}
}

func TestBadConfigIsRefused(t *testing.T) {
	taken := start(t, "a").Address()
	for want, spoil := range map[string]func(*Config){
		"name":      func(c *Config) { c.Name = "" },
		"key":       func(c *Config) { c.Key = nil },
		"label":     func(c *Config) { c.Label = "" },
		"host:port": func(c *Config) { c.Join = []string{"127.0.0.1:99999"} },
		"in use":    func(c *Config) { c.Bind = taken },
	} {
		config := validConfig("b")
		spoil(&config)
		if _, err := Start(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want an error about %q, got %v", want, err)
		}
	}
}

func TestLibraryLogDoesNotFlood(t *testing.T) {
	var out bytes.Buffer
	logger := log.New(&libraryLog{logger: slog.New(slog.NewTextHandler(&out, nil)), ctx: t.Context()}, "", 0)
	for range 100 {
		logger.Print("[DEBUG] memberlist: connection")
		logger.Print("[ERR] memberlist: bad label")
	}
	if got := out.String(); strings.Count(got, "\n") != 1 || !strings.Contains(got, "bad label") {
		t.Errorf("logged %q", got)
	}
}

func FuzzDecodeMessage(f *testing.F) {
	f.Add(message{kind: kindState, number: 7, from: "a", body: []byte("state")}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if m, ok := decodeMessage(data); ok && !bytes.Equal(m.encode(), data) {
			t.Errorf("%q came back as %q", data, m.encode())
		}
	})
}
