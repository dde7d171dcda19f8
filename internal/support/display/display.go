// Package display makes users' text safe to print on a terminal.
package display

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Text writes control characters, direction overrides and invalid bytes as Go
// escapes, so that a name cannot move the cursor or forge a line.
func Text(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		character := text[:size]
		if !strconv.IsGraphic(r) || r == utf8.RuneError {
			quoted := strconv.Quote(character)
			character = quoted[1 : len(quoted)-1]
		}
		out.WriteString(character)
		text = text[size:]
	}
	return out.String()
}
