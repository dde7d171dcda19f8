package status

import "slices"

const (
	// HiddenKey stands in for a key.
	HiddenKey = "(hidden)"
	// HiddenText stands in for a text that may quote a key or a message.
	HiddenText = "(details hidden)"
)

// keyFreeProblems are the codes whose texts never come from a message. Any other
// text may wrap a broker's error, and those quote routing keys.
var keyFreeProblems = []string{
	NoControlLog, NotSharded, SettingsUnknown, PolicyDiffers, PluginNodesUnknown, RetentionNear, BindingsUnknown, DirectConsumers, StrictOrderWaits, DiskGrows,
	RequeueLoop, MostlyKeyless, AutoAck, OrphanShards, PauseIgnored,
}

// MergeWithoutKeys is Merge for a reader who may see no key and no part of a
// message. The notice tells that reader how to see them.
func MergeWithoutKeys(reports []Report, notice string) Pool {
	reports = slices.Clone(reports)
	for i := range reports {
		r := &reports[i]
		r.Problems, r.Queues = ProblemsWithoutKeys(r.Problems), slices.Clone(r.Queues)
		for j := range r.Queues {
			if len(r.Queues[j].Blockers) > 0 {
				r.Queues[j].Blockers = []string{HiddenText}
			}
		}
	}
	pool := merge(reports, true)
	pool.Hidden = notice
	return pool
}

// ProblemsWithoutKeys keeps of each problem what anyone may see.
func ProblemsWithoutKeys(problems []Problem) []Problem {
	problems = slices.Clone(problems)
	for i, problem := range problems {
		if !slices.Contains(keyFreeProblems, problem.Code) {
			problems[i] = Problem{Code: problem.Code, VHost: problem.VHost, Queue: problem.Queue, Cause: HiddenText}
		}
	}
	return problems
}
