package pool_test

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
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
