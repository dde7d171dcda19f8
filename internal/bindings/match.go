package bindings

import (
	"bytes"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

type fanout []destination

func (f *fanout) add(_ string, _ wire.Table, to destination) { *f = append(*f, to) }

func (f *fanout) match(found []destination, _ string, _ wire.Table) ([]destination, bool) {
	return append(found, *f...), true
}

type direct map[string][]destination

func (d direct) add(key string, _ wire.Table, to destination) { d[key] = append(d[key], to) }

func (d direct) match(found []destination, key string, _ wire.Table) ([]destination, bool) {
	return append(found, d[key]...), true
}

// The wildcards of a topic exchange.
const oneWord, anyWords = "*", "#"

// topic looks only at the patterns that can match a key's first word.
type topic struct {
	literal direct
	// byFirstWord has those that start with a wildcard under anyWords.
	byFirstWord map[string][]pattern
}

type pattern struct {
	words []string
	to    destination
}

func isWildcard(word string) bool { return word == oneWord || word == anyWords }

func (t *topic) add(key string, _ wire.Table, to destination) {
	words := strings.Split(key, ".")
	first := words[0]
	if !slices.ContainsFunc(words, isWildcard) {
		t.literal.add(key, nil, to)
		return
	}
	if isWildcard(first) {
		first = anyWords
	}
	t.byFirstWord[first] = append(t.byFirstWord[first], pattern{words, to})
}

func (t *topic) match(found []destination, key string, _ wire.Table) ([]destination, bool) {
	// An empty key has no words, and not one empty word.
	words := make([]string, 0, 16)
	for rest, more := key, key != ""; more; {
		var word string
		word, rest, more = strings.Cut(rest, ".")
		words = append(words, word)
	}
	first, _, _ := strings.Cut(key, ".")
	for _, start := range []string{first, anyWords} {
		for _, p := range t.byFirstWord[start] {
			if p.matches(words) {
				found = append(found, p.to)
			}
		}
	}
	return t.literal.match(found, key, nil)
}

// matches backs up only to the last #, which keeps a pattern with many of them from taking exponential time.
func (p pattern) matches(words []string) bool {
	at, afterHash, hashEnd := 0, -1, 0
	for word := 0; word < len(words); {
		switch left := at < len(p.words); {
		case left && p.words[at] == anyWords:
			at++
			afterHash, hashEnd = at, word
		case left && (p.words[at] == oneWord || p.words[at] == words[word]):
			at, word = at+1, word+1
		case afterHash < 0:
			return false
		default:
			hashEnd++
			at, word = afterHash, hashEnd
		}
	}
	return !slices.ContainsFunc(p.words[at:], func(word string) bool { return word != anyWords })
}

type headers []headersBinding

type headersBinding struct {
	needsAll bool
	fields   []field
	to       destination
}

type field struct {
	name  string
	value wire.Value
}

func (h *headers) add(_ string, arguments wire.Table, to destination) {
	const matchArgument = "x-match"
	mode, withX := strings.CutSuffix(arguments.Text(matchArgument), "-with-x")
	b := headersBinding{needsAll: mode != "any", to: to}
	for name, value := range arguments.All() {
		if name := string(name); name != matchArgument && (withX || !strings.HasPrefix(name, "x-")) {
			b.fields = append(b.fields, field{name, value})
		}
	}
	*h = append(*h, b)
}

func (h *headers) match(found []destination, _ string, given wire.Table) ([]destination, bool) {
	for _, b := range *h {
		matched := 0
		for _, f := range b.fields {
			value, present := given.Get(f.name)
			if present && (!isPlain(value) || !isPlain(f.value)) {
				return found, false
			}
			if present && isEqual(value, f.value) {
				matched++
			}
		}
		if b.needsAll && matched == len(b.fields) || !b.needsAll && matched > 0 {
			found = append(found, b.to)
		}
	}
	return found, true
}

// isPlain reports whether a value is one that every broker compares in the same way, and that the
// management API shows as it is. It shows a field with no value, which matches any, as "undefined".
func isPlain(v wire.Value) bool {
	_, isInteger := v.Integer()
	return isInteger || v.Type == 't' || v.Type == 'S' && utf8.Valid(v.Data) && string(v.Data) != "undefined"
}

func isEqual(a, b wire.Value) bool {
	first, firstIsInteger := a.Integer()
	second, secondIsInteger := b.Integer()
	if firstIsInteger && secondIsInteger {
		return first == second
	}
	return a.Type == b.Type && bytes.Equal(a.Data, b.Data)
}
