package pool_test

import (
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/shardproxy/shardproxy/internal/rig"
	"github.com/shardproxy/shardproxy/internal/rig/traffic"
)

// nameServer gives the same addresses for every name, or NXDOMAIN for none.
type nameServer struct {
	address string
	hosts   atomic.Pointer[[]string]
	queries atomic.Int32
}

func startNameServer(t *testing.T) *nameServer {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	s := &nameServer{address: socket.LocalAddr().String()}
	s.answer()
	var serving sync.WaitGroup
	serving.Go(func() { _ = (&dns.Server{PacketConn: socket, Handler: s}).ActivateAndServe() })
	t.Cleanup(func() {
		_ = socket.Close()
		serving.Wait()
	})
	return s
}

func (s *nameServer) answer(hosts ...string) {
	s.hosts.Store(&hosts)
	s.queries.Store(0)
}

func (s *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply, question, hosts := new(dns.Msg).SetReply(query), query.Question[0], *s.hosts.Load()
	if reply.Authoritative = true; len(hosts) == 0 {
		reply.Rcode = dns.RcodeNameError
	}
	if question.Qtype == dns.TypeA {
		s.queries.Add(1)
		for _, host := range hosts {
			reply.Answer = append(reply.Answer, &dns.A{
				Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.ParseIP(host),
			})
		}
	}
	_ = w.WriteMsg(reply)
}

// An alarm keeps the addresses of new members out of the control log, so here
// nothing but DNS can introduce them.
func TestJoinNameMergesIslandsOnceItResolves(t *testing.T) {
	extra(t)
	node := rig.StartNode(t, rig.Options{})
	p := newPoolOn(t, node.Broker, "classic", 6)
	founder := p.start(settings{"gossip": "off"})
	founder.publisher().Publish(t, 3000)
	founder.Kill()
	node.MemoryAlarm(t, true)

	server, port := startNameServer(t), strconv.Itoa(rig.FreePort(t))
	hosts := []string{"127.0.0.11", "127.0.0.12", "127.0.0.13"}
	var members []*member
	for _, host := range hosts {
		m := p.start(settings{"gossip": net.JoinHostPort(host, port), "join": []string{"pool.test."}, "join_resolver": server.address})
		m.consume(traffic.ConsumerOptions{Prefetch: 5, Work: 20 * time.Millisecond})
		members = append(members, m)
	}
	for _, answer := range [][]string{nil, {"127.0.0.21", "127.0.0.22"}} {
		server.answer(answer...)
		rig.Eventually(t, "the name is asked for again", func() bool { return int(server.queries.Load()) > len(members) })
		for _, m := range members {
			awaitPool(m)
		}
	}
	p.Await(t, "the islands deliver", func(c traffic.Counts) bool { return c.Acked > 0 })
	server.answer(hosts...)
	timed(t, "merged", func() { awaitPool(members...) })
	awaitShares(members)
	for _, m := range members {
		m.consume(traffic.ConsumerOptions{})
	}
	p.finishWithoutRepeats()
}

func TestMemberJoinsWhileAnAlarmHoldsItsAnnouncement(t *testing.T) {
	extra(t)
	node := rig.StartNode(t, rig.Options{})
	p := newPoolOn(t, node.Broker, "classic", 4)
	veteran, witness := p.start(), p.start()
	awaitPool(veteran, witness)
	witness.Kill()
	veteran.consume(traffic.ConsumerOptions{})
	node.MemoryAlarm(t, true)
	latecomer := p.start()
	latecomer.consume(traffic.ConsumerOptions{})
	awaitShares([]*member{veteran, latecomer})
	throughout(t, sized(6*time.Second, time.Minute), "the latecomer stays", func() bool { return !veteran.hasLost(latecomer) })

	// With the veteran gone, only the latecomer's own record can lead to it.
	node.MemoryAlarm(t, false)
	veteran.Kill()
	awaitPool(latecomer, p.start())
}
