package bindings

import (
	"regexp"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The integration tests compare whole tables with the broker. This compares patterns with a regular expression.
func FuzzTopicPattern(f *testing.F) {
	for _, seed := range [][2]string{
		{"#", ""}, {"*", ""}, {"", ""}, {"a.#", "a"}, {"#.b", "a.b.b"}, {"a.*.#.c", "a.c"}, {"*.*", "."}, {"a.#.b.#.c", "a.b.x.b.c"}, {"#", "#"},
		{strings.Repeat("#.", 60) + "b", strings.Repeat("a.", 120) + "c"},
	} {
		f.Add(seed[0], seed[1])
	}
	// Each word ends in a dot, so that an empty text has none.
	ended := func(text string) string {
		if text == "" {
			return ""
		}
		return text + "."
	}
	f.Fuzz(func(t *testing.T, binding, key string) {
		if len(binding) > 255 || strings.ToValidUTF8(binding+" "+key, "") != binding+" "+key {
			t.Skip()
		}
		expression := ""
		for word := range strings.SplitAfterSeq(ended(binding), ".") {
			wildcard, isWildcard := map[string]string{"*.": `[^.]*\.`, "#.": `(?:[^.]*\.)*`}[word]
			if !isWildcard {
				wildcard = regexp.QuoteMeta(word)
			}
			expression += wildcard
		}
		exchange := newMatcher("topic")
		exchange.add(binding, nil, destination{queue: "q"})
		found, _ := exchange.match(nil, key, nil)
		if want := regexp.MustCompile("^" + expression + "$").MatchString(ended(key)); want != (len(found) > 0) {
			t.Errorf("%q matches %q: got %d, want %t", binding, key, len(found), want)
		}
	})
}

// Anybody can ask a question, so the most that one may do is to have the bindings read again.
func FuzzQuestion(f *testing.F) {
	for _, question := range []string{`{"exchange":"events","destination":"q","added":true}`, `{"exchange":"events"}`, `{"exchange":"other"}`, `{"added":1}`, "null"} {
		f.Add(question)
	}
	f.Fuzz(func(t *testing.T, question string) {
		x := &Watched{names: []string{"events"}, last: []Exchange{{Name: "events"}}}
		table := &loaded{}
		x.loaded.Store(table)
		w := Watcher{watched: map[string]*Watched{"events": x}}
		w.asked(question)
		if dropped := x.loaded.Load() != table; dropped != (len(x.awaited) == 1) || dropped && x.awaited[0].Exchange != "events" {
			t.Errorf("%q drops the table: %t, and awaits %+v", question, dropped, x.awaited)
		}
	})
}

// A binding with a message's own headers takes that message, unless it is left to the broker.
func FuzzHeadersBinding(f *testing.F) {
	f.Add([]byte(wire.Table{}.Append("a", wire.Long(1)).Append("x-b", wire.String("c"))))
	f.Add([]byte(wire.Table{}.Append("a", wire.Array())))
	f.Fuzz(func(t *testing.T, given []byte) {
		headers := wire.Table(given)
		if headers.Validate() != nil {
			return
		}
		arguments := wire.Table{}.Append("x-match", wire.String("all-with-x"))
		for name := range headers.All() {
			value, _ := headers.Get(string(name))
			arguments = arguments.Append(string(name), value)
		}
		exchange := newMatcher("headers")
		exchange.add("", arguments, destination{queue: "q"})
		if found, known := exchange.match(nil, "", headers); known && len(found) != 1 {
			t.Errorf("%q does not match itself", headers)
		}
	})
}
