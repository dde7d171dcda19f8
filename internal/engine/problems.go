package engine

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/shardproxy/shardproxy/internal/status"
)

// maxProblemsPerCode keeps a problem that many queues have from hiding the others.
const maxProblemsPerCode = 256

// The codes of problems, which scripts may rely on.
const (
	problemNoControlLog    = "control-log-unavailable"
	problemNotSharded      = "not-sharded"
	problemUnknownSettings = "settings-unknown"
	problemPolicyDiffers   = "policy-differs"
	problemPluginNodes     = "plugin-nodes-unknown"
	problemReader          = "reader-failing"
	problemInlet           = "inlet-stalled"
	problemBurial          = "dead-lettering-stalled"
	problemRetention       = "retention-near"
	problemNoGrant         = "slow-path"
	problemRefused         = "sharding-refused"
	problemPolicyConflict  = "policy-conflict"
	problemDirectConsumers = "direct-consumers"
	problemHeldBack        = "strict-order-waits"
	problemNoRealQueue     = "no-real-queue"
	problemDiskGrows       = "disk-grows"
)

// problems keeps what an operator should know, and logs each thing once.
type problems struct {
	logger *slog.Logger

	mu sync.Mutex
	// byCode holds the oldest first, which makes way when there are too many.
	byCode map[string][]status.Problem
}

func about(vhost, queue string) func(status.Problem) bool {
	return func(problem status.Problem) bool { return problem.VHost == vhost && problem.Queue == queue }
}

func (p *problems) raise(problem status.Problem) {
	if p.keep(problem) {
		p.logger.Warn(problem.Code, "vhost", problem.VHost, "queue", problem.Queue, "cause", problem.Cause, "remedy", problem.Remedy)
	}
}

func (p *problems) keep(problem status.Problem) (isNew bool) {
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
		p.byCode = map[string][]status.Problem{}
	}
	p.byCode[problem.Code] = append(alike, problem)
	return true
}

// clear drops a queue's problem of one code, or with "" all of them.
func (p *problems) clear(code, vhost, queue string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for kept, alike := range p.byCode {
		if code == "" || code == kept {
			p.byCode[kept] = slices.DeleteFunc(alike, about(vhost, queue))
		}
	}
}

func (p *problems) list() []status.Problem {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := slices.Concat(slices.Collect(maps.Values(p.byCode))...)
	slices.SortFunc(all, func(a, b status.Problem) int {
		return cmp.Or(cmp.Compare(a.VHost, b.VHost), cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Code, b.Code))
	})
	return all
}

func (v *VHost) raise(code, queue, cause, remedy string) {
	v.engine.problems.raise(status.Problem{Code: code, VHost: v.name, Queue: queue, Cause: cause, Remedy: remedy})
}

func (v *VHost) resolve(code, queue string) { v.engine.problems.clear(code, v.name, queue) }
