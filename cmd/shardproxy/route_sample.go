package main

import (
	"fmt"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

// maxRouteSamples is how many of a file's messages route shows. For more, there is advise.
const maxRouteSamples = 100

type routeSample struct {
	routeKey
	Sources []routeSource `json:"sources"`
}

type routeSource struct {
	Source string `json:"source"`
	// Found is "" when the message has nothing there.
	Found string `json:"found"`
}

func (r *routeReport) placeSamples(messages []wire.Message) {
	g := r.generation
	if g == nil {
		return
	}
	for i := range messages {
		m, properties := &messages[i], messages[i].Parsed()
		sample := routeSample{routeKey: routeKey{Key: g.Key.Of(m, properties)}}
		for _, source := range g.Key {
			sample.Sources = append(sample.Sources, routeSource{source.String(), routing.Key{source}.Of(m, properties)})
		}
		if sample.Key != "" && !g.Traits().External {
			sample.Shard = new(g.Placement().Shard(sample.Key))
		}
		r.Samples = append(r.Samples, sample)
	}
}

func (s routeSample) print(text *strings.Builder, number int) {
	switch {
	case s.Key == "":
		fmt.Fprintf(text, "  sample %d has no key, so it goes to any shard, in no order\n", number)
	case s.Shard == nil:
		fmt.Fprintf(text, "  sample %d has key %q\n", number, s.Key)
	default:
		fmt.Fprintf(text, "  sample %d has key %q, which lands on shard %d\n", number, s.Key, *s.Shard)
	}
	for _, source := range s.Sources {
		found := "nothing"
		if source.Found != "" {
			found = fmt.Sprintf("%q", source.Found)
		}
		fmt.Fprintf(text, "    %s finds %s\n", display.Text(source.Source), found)
	}
}
