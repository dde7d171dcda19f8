package layout

import "github.com/shardproxy/shardproxy/internal/message/wire"

// Unshardable is a reason why a queue that matches a policy stays an ordinary one.
type Unshardable string

// The reasons that follow from how a queue is declared.
const (
	IsExclusive    Unshardable = "it is exclusive"
	IsAutoDelete   Unshardable = "it is auto-delete"
	Expires        Unshardable = "it has x-expires"
	IsSingleActive Unshardable = "it has a single active consumer"
)

// WhyUnshardable returns the reason that a queue's flags and arguments give, or "".
func WhyUnshardable(exclusive, autoDelete bool, arguments wire.Table) Unshardable {
	switch _, expires := arguments.Get("x-expires"); {
	case exclusive:
		return IsExclusive
	case autoDelete:
		return IsAutoDelete
	case expires:
		return Expires
	case arguments.Flag("x-single-active-consumer"):
		return IsSingleActive
	}
	return ""
}

func (u Unshardable) Error() string {
	return "it matches a policy but is not sharded, because " + string(u)
}

// Remedy says what an operator can do about it.
func (Unshardable) Remedy() string { return "declare it differently, or narrow the policy's pattern" }
