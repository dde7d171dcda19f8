package sharded

import (
	"bytes"
	"testing"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/controllog"
)

// Anybody who may use the default exchange can send a notice.
func FuzzNotice(f *testing.F) {
	for _, body := range []string{`{"token":"SECRET","text":"a"}`, `{"token":"SECRET","asker":"w"}`, `{"token":""}`, `{"token":7}`, "null", "", `[[[[`} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		questions, answers := 0, 0
		// With no room to send, answers are dropped before they need a broker.
		n := Notices{Asked: func(string) { questions++ }, vhost: &VHost{Log: &controllog.Log{}}, sending: semaphore.NewWeighted(0)}
		n.Expect("SECRET", func(string) { answers++ })
		n.receive(body)
		n.receive(body)
		hasToken := bytes.Contains(body, []byte("SECRET")) || bytes.Contains(body, []byte(`\u`))
		if answers > 1 || answers == 1 && (!hasToken || questions > 0) {
			t.Errorf("%q, sent twice, counts as %d answers and %d questions", body, answers, questions)
		}
	})
}
