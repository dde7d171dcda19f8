package routing

import (
	"regexp"
	"strings"
)

const (
	// Prefix starts the name of everything that shardproxy makes on a broker.
	Prefix = "shardproxy."
	// HeaderPrefix starts the headers that only a sidecar may set.
	HeaderPrefix = "x-shardproxy-"
	// PluginPrefix starts the names of the sharding plugin's queues.
	PluginPrefix = "sharding: "
	// ModulusHash is the sharding plugin's type of exchange.
	ModulusHash = "x-modulus-hash"

	// DeadQueue takes what the broker itself removes from any shard of the vhost.
	// It is also the name of the exchange in front of it.
	DeadQueue = Prefix + "dead"

	// maxStemName leaves room for the prefix, an id and a suffix in 255 bytes.
	maxStemName = 180
)

// IsReserved reports whether a name can never be sharded.
func IsReserved(name string) bool {
	return name == "" || strings.HasPrefix(name, Prefix) || strings.HasPrefix(name, "amq.") ||
		IsPluginShard(name)
}

// IsPluginShard reports whether a queue is one of the sharding plugin's.
func IsPluginShard(name string) bool { return strings.HasPrefix(name, PluginPrefix) }

// GrantPattern is the permission pattern that covers one sharded queue's
// internal names, and no other queue's.
func GrantPattern(name string) string { return "^" + regexp.QuoteMeta(Stem(name)) + "[^.]+$" }

// Stem starts the internal names of one sharded queue. No dot follows it.
func Stem(name string) string {
	return Prefix + "q." + strings.ToValidUTF8(name[:min(len(name), maxStemName)], "") + "."
}
