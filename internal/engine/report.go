package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backlog"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/buildinfo"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// pollPatience keeps a slow broker from holding up a readiness probe.
const pollPatience = 500 * time.Millisecond

// Report describes this member from memory. See PollBacklogs.
func (e *Engine) Report() status.Report {
	report := status.Report{
		Member: e.ID, Version: buildinfo.Version(), Stopping: e.Stopping.Load(), Members: e.Peers.Size(), Address: e.Peers.Address(),
		Connections: int(e.Connections.Load()), MemoryBytes: e.Budget.Used(), Problems: e.Problems.List(),
		Ready: e.Health() == nil, Queues: []status.QueueReport{},
	}
	for _, v := range e.openVHosts() {
		if err := v.Log.Health(); err != nil {
			report.Problems = append(report.Problems, status.Problem{
				Code: status.NoControlLog, VHost: v.Name, Cause: err.Error(),
				Remedy: "check that the broker is up and that the sidecar's account has rights in the vhost; `shardproxy doctor` tells which",
			})
		}
	}
	queues := e.queues()
	slices.SortFunc(queues, func(a, b *control.Queue) int {
		return cmp.Or(cmp.Compare(a.VHost.Name, b.VHost.Name), cmp.Compare(a.Name, b.Name))
	})
	for _, q := range queues {
		report.Queues = append(report.Queues, q.Backlog.Report()...)
	}
	report.LimitStuck()
	return report
}

// PeerReport answers a peer's request.
func (e *Engine) PeerReport() []byte {
	report := peers.Report{Report: e.Report(), Sequences: map[string]uint64{}, Forwarding: map[string]int{}, Next: map[string]uint64{}}
	for _, q := range e.queues() {
		q.Backlog.AddToPeerReport(&report)
	}
	// Nothing in a report can fail to encode.
	encoded, _ := json.Marshal(report)
	return encoded
}

// PoolReports describes every member that answers, this one first.
func (e *Engine) PoolReports(ctx context.Context) []status.Report {
	e.PollBacklogs(true)
	reports := []status.Report{e.Report()}
	for _, peer := range e.Peers.Reports(ctx, false) {
		reports = append(reports, peer.Report)
	}
	return status.TrustOwnPoll(reports)
}

// PollBacklogs asks the broker for the backlogs that the next Report shows: of
// every shard, or only of those that no peer owns. It does not wait for long.
func (e *Engine) PollBacklogs(everything bool) {
	if e.ctx.Err() != nil || !e.polling.CompareAndSwap(false, true) {
		return
	}
	ctx, cancel := context.WithTimeout(e.ctx, backlog.PollLifetime)
	go func() {
		defer cancel()
		defer e.polling.Store(false)
		for _, q := range e.queues() {
			q.Backlog.Poll(ctx, everything)
		}
	}()
	wait.Sleep(ctx, pollPatience)
}
