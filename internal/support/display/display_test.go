package display

import "testing"

func TestText(t *testing.T) {
	for text, want := range map[string]string{
		`orders "é" 注文 ^a\.b$`: `orders "é" 注文 ^a\.b$`,
		"a\x1b[2Jb":            `a\x1b[2Jb`,
		"a\r\nb\t":             `a\r\nb\t`,
		"\u009b31m":            `\u009b31m`,
		"a\u202eb":             `a\u202eb`,
		"a\xffb":               `a\xffb`,
	} {
		if got := Text(text); got != want {
			t.Errorf("Text(%q) = %s, want %s", text, got, want)
		}
	}
}

func TestShellWord(t *testing.T) {
	for text, want := range map[string]string{
		"eu/orders-1": "eu/orders-1",
		"":            "''",
		"it's $HOME":  `'it'\''s $HOME'`,
		"a\n":         `$'\x61\x0a'`,
	} {
		if got := ShellWord(text); got != want {
			t.Errorf("ShellWord(%q) = %s, want %s", text, got, want)
		}
	}
}
