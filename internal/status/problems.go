package status

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"sync"
)

// maxProblemsPerCode keeps a problem that many queues have from hiding the others.
const maxProblemsPerCode = 256

// The codes of problems, which scripts may rely on.
const (
	NoControlLog         = "control-log-unavailable"
	NotSharded           = "not-sharded"
	SettingsUnknown      = "settings-unknown"
	PolicyDiffers        = "policy-differs"
	PluginNodesUnknown   = "plugin-nodes-unknown"
	ReaderFailing        = "reader-failing"
	InletStalled         = "inlet-stalled"
	DeadLetteringStalled = "dead-lettering-stalled"
	RetentionNear        = "retention-near"
	BindingsUnknown      = "bindings-unknown"
	ShardingRefused      = "sharding-refused"
	PolicyConflict       = "policy-conflict"
	DirectConsumers      = "direct-consumers"
	StrictOrderWaits     = "strict-order-waits"
	NoRealQueue          = "no-real-queue"
	DiskGrows            = "disk-grows"
	RequeueLoop          = "requeue-loop"
	MostlyKeyless        = "mostly-keyless"
	AutoAck              = "auto-ack"
	OrphanShards         = "orphan-shards"
	PauseIgnored         = "pause-ignored"
)

// Problems keeps what an operator should know, and logs each thing once.
type Problems struct {
	Logger *slog.Logger

	mu sync.Mutex
	// byCode holds the oldest first, which makes way when there are too many.
	byCode map[string][]Problem
}

func about(vhost, queue string) func(Problem) bool {
	return func(problem Problem) bool { return problem.VHost == vhost && problem.Queue == queue }
}

// Raise replaces a problem of the same code and queue.
func (p *Problems) Raise(problem Problem) {
	if p.keep(problem) {
		p.Logger.Warn(problem.Code, "vhost", problem.VHost, "queue", problem.Queue, "cause", problem.Cause, "remedy", problem.Remedy)
	}
}

func (p *Problems) keep(problem Problem) (isNew bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	alike := p.byCode[problem.Code]
	if at := slices.IndexFunc(alike, about(problem.VHost, problem.Queue)); at >= 0 {
		alike[at] = problem
		return false
	}
	if len(alike) == maxProblemsPerCode {
		alike = slices.Delete(alike, 0, 1)
	}
	if p.byCode == nil {
		p.byCode = map[string][]Problem{}
	}
	p.byCode[problem.Code] = append(alike, problem)
	return true
}

// Clear drops a queue's problem of one code, or with "" all of them.
func (p *Problems) Clear(code, vhost, queue string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for kept, alike := range p.byCode {
		if code == "" || code == kept {
			p.byCode[kept] = slices.DeleteFunc(alike, about(vhost, queue))
		}
	}
}

// List is sorted by vhost, queue and code.
func (p *Problems) List() []Problem {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := slices.Concat(slices.Collect(maps.Values(p.byCode))...)
	slices.SortFunc(all, func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.VHost, b.VHost), cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Code, b.Code))
	})
	return all
}
