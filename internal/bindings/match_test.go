package bindings

import (
	"regexp"
	"strings"
	"testing"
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
