package layout

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func argument(name string, value wire.Value) wire.Table { return wire.Table{}.Append(name, value) }

func TestInequivalentLooksOnlyAtMeaning(t *testing.T) {
	ttl := argument("x-message-ttl", wire.Long(5))
	for _, c := range []struct {
		a, b wire.Table
		want string
	}{
		{nil, argument("x-queue-type", wire.String("classic")), ""},
		{nil, argument("x-queue-type", wire.String("quorum")), "x-queue-type"},
		{ttl, ttl.Append("x-note", wire.Long(1)), ""},
		{ttl, argument("x-message-ttl", wire.Value{Type: 'I', Data: []byte{0, 0, 0, 5}}), ""},
		{ttl, argument("x-message-ttl", wire.Long(6)), "x-message-ttl"},
	} {
		if got := Inequivalent(c.a, c.b); got != c.want {
			t.Errorf("%v and %v: got %q, want %q", c.a.Decoded(), c.b.Decoded(), got, c.want)
		}
	}
}

func TestOverlayPrefersTheFirstTable(t *testing.T) {
	merged := Overlay(argument("a", wire.String("1")), argument("a", wire.String("2")).Append("b", wire.String("3")))
	if merged.Text("a") != "1" || merged.Text("b") != "3" || len(merged.Decoded()) != 2 {
		t.Errorf("got %v", merged.Decoded())
	}
}
