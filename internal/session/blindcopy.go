package session

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// addBlindCopy has the broker route a publish by one more key, which no consumer
// sees. A queue that several keys reach still gets one copy.
func addBlindCopy(p *publishing, properties *wire.Properties, key string) {
	keys, given := properties.Headers().Get("BCC")
	if given && keys.Type != 'A' {
		// The broker refuses it.
		return
	}
	keys = wire.Array(append(slices.Collect(keys.Elements()), wire.String(key))...)
	properties.SetHeaders(properties.Headers().With("BCC", keys))
	p.Properties = properties.Append(nil)
}
