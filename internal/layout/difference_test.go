package layout

import (
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

func TestADefaultOrderDiffersOnlyFromNoOrder(t *testing.T) {
	for _, c := range []struct {
		logged routing.Order
		given  bool
		want   string
	}{
		{routing.OrderKey, false, ""},
		{routing.OrderKey, true, "the policy has order strict, but the layout has key"},
		{routing.OrderNone, false, "the policy has order strict, but the layout has none"},
	} {
		l := Layout{Spec: Spec{Order: c.logged}}
		if got := l.Difference(&routing.Policy{Order: routing.OrderStrict, OrderGiven: c.given}); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
