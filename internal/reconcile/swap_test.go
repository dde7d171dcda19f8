package reconcile

import (
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestSwapWaitsForTheOldInletsFence(t *testing.T) {
	l := sharded("0a", routing.Classic)
	l.Swap = &layout.Swap{ID: "s", From: []string{"old"}, To: "orders", Sealed: true}
	type look struct {
		at        time.Duration
		consumers int
		fenced    bool
	}
	for name, c := range map[string]struct {
		looks []look
		ends  bool
	}{
		"no fence":                   {[]look{{}, {}}, true},
		"a forwarder is stopping":    {[]look{{fenced: true}, {fenced: true}}, false},
		"it has left":                {[]look{{fenced: true}, {fenced: true}, {}}, true},
		"the fence has leaked":       {[]look{{fenced: true}, {fenced: true}, {fenceLeaksAfter, 0, true}}, true},
		"its holder was seen living": {[]look{{fenced: true}, {fenced: true}, {time.Second, 1, true}, {fenceLeaksAfter, 0, true}}, false},
	} {
		swap, v, last := &Swap{}, viewOf(l), ""
		for _, look := range c.looks {
			v.Now = start.Add(look.at)
			last = round(swap, v, func(action Action) (Observation, error) {
				switch a := action.(type) {
				case CountInlets:
					return InletsCounted{CountInlets: a, Consumers: look.consumers}, nil
				case CheckFence:
					return FenceChecked{a, look.fenced && a.Queue == "old"}, nil
				case ProveEmpty:
					return ProvedEmpty(a), nil
				}
				return nil, nil
			})
		}
		expect(t, name, strings.HasSuffix(last, "layout.Swapped"), c.ends)
	}
}
