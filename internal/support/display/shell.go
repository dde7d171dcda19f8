package display

import (
	"fmt"
	"regexp"
	"strings"
)

var plainWord = regexp.MustCompile(`^[\w.:/@+,-]+$`)

// ShellWord quotes text so that it is safe both to print and to paste into a shell.
func ShellWord(text string) string {
	switch {
	case plainWord.MatchString(text):
		return text
	case Text(text) == text:
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var escaped strings.Builder
	for _, b := range []byte(text) {
		fmt.Fprintf(&escaped, `\x%02x`, b)
	}
	return "$'" + escaped.String() + "'"
}
