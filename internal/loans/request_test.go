package loans

import "testing"

func TestARequestNeedsTheSecretOfItsOwnVHost(t *testing.T) {
	for _, c := range []struct {
		signed, checked string
		want            bool
	}{{"ours", "ours", true}, {"another vhost's", "ours", false}, {"", "", false}} {
		request := Request{ID: "member"}
		request.Sign([]byte(c.signed))
		if got := request.SignedWith([]byte(c.checked)); got != c.want {
			t.Errorf("signed with %q and checked with %q: got %t", c.signed, c.checked, got)
		}
	}
}
