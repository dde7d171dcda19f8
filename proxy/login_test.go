package proxy

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func TestLoginsThatWouldBorrowTheSidecarsStandingAreRefused(t *testing.T) {
	amqplain := func(user string) string {
		return string(wire.Table{}.Append("PASSWORD", wire.String("guest")).Append("LOGIN", wire.String(user)))
	}
	for _, login := range []struct {
		mechanism, response string
		local, remote       bool
	}{
		{"PLAIN", "\x00app\x00guest", true, true},
		{"PLAIN", "\x00guests\x00secret", true, true},
		{"PLAIN", "\x00guest\x00guest", true, false},
		{"plain", "app\x00guest\x00guest", true, false},
		{"AMQPLAIN", amqplain("app"), true, true},
		{"AMQPLAIN", amqplain("guest"), true, false},
		{"AMQPLAIN", "\xffnot a table", true, true},
		{"ANONYMOUS", "", true, false},
		{"RABBIT-CR-DEMO", "guest", true, false},
		{"EXTERNAL", "", false, false},
		{"external", "app", false, false},
	} {
		for remote, allowed := range map[bool]bool{false: login.local, true: login.remote} {
			if err := checkLogin(login.mechanism, login.response, remote); (err == nil) != allowed || !allowed && !wire.HasCode(err, wire.AccessRefused) {
				t.Errorf("%s %q, remote %t: %v", login.mechanism, login.response, remote, err)
			}
		}
	}
}
