package routing

import "strings"

const (
	// Prefix starts the name of everything that shardproxy makes on a broker.
	Prefix = "shardproxy."
	// HeaderPrefix starts the headers that only a sidecar may set.
	HeaderPrefix = "x-shardproxy-"
	// PluginPrefix starts the names of the sharding plugin's queues.
	PluginPrefix = "sharding: "

	// maxStemName leaves room for the prefix, an id and a suffix in 255 bytes.
	maxStemName = 180
)

// IsReserved reports whether a name can never be sharded.
func IsReserved(name string) bool {
	return name == "" || strings.HasPrefix(name, Prefix) || strings.HasPrefix(name, "amq.") ||
		strings.HasPrefix(name, PluginPrefix)
}

// Stem starts the internal names of one sharded queue, so that one permission
// pattern covers them and no other queue's.
func Stem(name string) string {
	return Prefix + "q." + strings.ToValidUTF8(name[:min(len(name), maxStemName)], "") + "."
}
