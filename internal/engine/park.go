package engine

import (
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
)

func (q *Queue) park(m *wire.Message) error {
	v := q.vhost
	lot := parking.Lot{Queue: q.name, Log: v.log, Topology: v.topology, Publisher: v.publisher}
	if err := lot.Park(q.ctx, m); err != nil {
		return err
	}
	q.counters.parked.Add(1)
	return nil
}
