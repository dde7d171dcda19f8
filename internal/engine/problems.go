package engine

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/shardproxy/shardproxy/internal/status"
)

const maxProblems = 256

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
)

type problemKey struct{ code, vhost, queue string }

// problems keeps what an operator should know, and logs each thing once.
type problems struct {
	logger *slog.Logger

	mu      sync.Mutex
	current map[problemKey]status.Problem
}

func (p *problems) raise(problem status.Problem) {
	key := problemKey{problem.Code, problem.VHost, problem.Queue}
	p.mu.Lock()
	_, known := p.current[key]
	if p.current == nil {
		p.current = map[problemKey]status.Problem{}
	}
	if known || len(p.current) < maxProblems {
		p.current[key] = problem
	}
	p.mu.Unlock()
	if !known {
		p.logger.Warn(problem.Code, "vhost", problem.VHost, "queue", problem.Queue, "cause", problem.Cause, "remedy", problem.Remedy)
	}
}

// clear drops a queue's problem of one code, or with "" all of them.
func (p *problems) clear(code, vhost, queue string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if code != "" {
		delete(p.current, problemKey{code, vhost, queue})
		return
	}
	maps.DeleteFunc(p.current, func(key problemKey, _ status.Problem) bool { return key.vhost == vhost && key.queue == queue })
}

func (p *problems) list() []status.Problem {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.SortedFunc(maps.Values(p.current), func(a, b status.Problem) int {
		return cmp.Or(cmp.Compare(a.VHost, b.VHost), cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Code, b.Code))
	})
}

func (v *VHost) raise(code, queue, cause, remedy string) {
	v.engine.problems.raise(status.Problem{Code: code, VHost: v.name, Queue: queue, Cause: cause, Remedy: remedy})
}

func (v *VHost) resolve(code, queue string) { v.engine.problems.clear(code, v.name, queue) }
