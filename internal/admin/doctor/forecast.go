package doctor

import (
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// GrantCommand returns the rabbitmqctl command that gives a new account what a sidecar needs to
// shard one queue. The arguments are the queue's own, merged with its broker policies.
func GrantCommand(vhost, user, queue string, arguments wire.Table) string {
	policy := &routing.Policy{Kind: routing.KindQueue}
	v := &visit{vhost: vhost, subjects: []*subject{{name: queue, policy: policy, layout: forecast(queue, policy), arguments: arguments}}}
	return v.setPermissions(v.leastGrant(user))
}
