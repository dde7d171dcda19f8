package config

import (
	"regexp"
	"strings"
)

var (
	separators  = strings.NewReplacer("_", "", "-", "")
	leadingWord = regexp.MustCompile(`^[\pL\pN_.-]{0,64}`)
)

// folded makes stream_port, stream-port and StreamPort the same word.
func folded(word string) string { return separators.Replace(strings.ToLower(strings.TrimSpace(word))) }

// shownKey cuts a mistyped key short, since a password may have run into it.
func shownKey(key string) string {
	word := leadingWord.FindString(key)
	if word != key {
		word += "..."
	}
	return word
}

// nearest returns the key that word may have meant, or "".
func nearest(word string, keys []string) string {
	word = folded(leadingWord.FindString(word))
	best, bestDistance := "", min(2, (len(word)+1)/2)+1
	for _, key := range keys {
		if d := distance(word, folded(key)); d < bestDistance {
			best, bestDistance = key, d
		}
	}
	for _, key := range keys {
		if best == "" && len(word) > 2 && (strings.HasPrefix(word, folded(key)) || strings.Contains(folded(key), word)) {
			best = key
		}
	}
	return best
}

// distance counts the edits that turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
