package inlet

import (
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// inflowPeriod is half the longest time that an Inflow covers.
	inflowPeriod = 30 * time.Second
	maxExchanges = 8
)

// inflowMeter follows the ways by which messages have lately reached the shards. It is under the Readers' lock.
type inflowMeter struct {
	// periods holds the last period and the open one.
	periods [2]period
}

type period struct {
	// straight and forwarded are the queue's counters at its start.
	straight, forwarded uint64
	exchanges           []string
}

// note takes the exchange of a forwarded message. A dead letter's says nothing of where apps publish.
func (i *inflowMeter) note(m *wire.Message) {
	open := &i.periods[1]
	if m.Exchange == "" || len(open.exchanges) == maxExchanges || slices.Contains(open.exchanges, m.Exchange) {
		return
	}
	if !origin.HasDied(m.Parsed()) && !strings.HasPrefix(m.Exchange, routing.Prefix) {
		open.exchanges = append(open.exchanges, strings.Clone(m.Exchange))
	}
}

func (f *Forwarder) turnPeriod() {
	counters, periods := &f.queue.Counters, &f.inflow.periods
	f.Do(func(*consumerpool.Group) {
		periods[0], periods[1] = periods[1], period{straight: counters.Straight.Load(), forwarded: counters.Forwarded.Load()}
	})
}

// Inflow says what this member has put into the shards in about the last minute, and by which way.
func (f *Forwarder) Inflow() (inflow status.Inflow) {
	q := f.queue
	f.Do(func(*consumerpool.Group) {
		last, open := f.inflow.periods[0], f.inflow.periods[1]
		inflow = status.Inflow{
			Straight: q.Counters.Straight.Load() - last.straight, ViaInlet: q.Counters.Forwarded.Load() - last.forwarded,
			Exchanges: slices.Concat(last.exchanges, open.exchanges), From: q.From,
		}
	})
	return inflow
}
