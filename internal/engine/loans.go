package engine

import (
	"net"
	"slices"

	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/loans"
)

// ServeBorrower lends to another member of the pool, until the connection ends.
func (e *Engine) ServeBorrower(conn net.Conn) {
	link, request, err := loans.Listen(e.ctx, conn, e.Dialer.Heartbeat)
	if err != nil {
		return
	}
	defer link.Close()
	for _, q := range e.queues() {
		if q.VHost.Name != request.VHost || q.Name != request.Queue || !request.SignedWith(q.VHost.Log.State().Secret) {
			continue
		}
		if readers := q.Consumers.Group(request.Group); readers != nil {
			readers.Lend(link, request)
		}
	}
}

// Lends reports whether other members' apps may hold messages that this one has read.
func (e *Engine) Lends() bool { return slices.ContainsFunc(e.readers(), (*consume.Readers).Lends) }
