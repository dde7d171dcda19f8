package read

import (
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

// TellEnd has the control log told that a reader has found its shard's end. The real queue goes on
// filling, so there that is true only until another reader takes over and delivers what came later.
func TellEnd(v *sharded.VHost, shards *backend.Shards, by backend.Reader, end layout.Read) {
	if shards.RealQueue {
		v.Tell(controllog.While{Record: end, Holds: by.Fresh})
	} else {
		v.Tell(end)
	}
}

// TellEnd is the function of that name for the pump's reader.
func (p *Pump) TellEnd(v *sharded.VHost, shards *backend.Shards, end layout.Read) {
	TellEnd(v, shards, p.reader, end)
}
