package routing

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"
)

// KeySourceForms lists the kinds of source, for help and errors.
const KeySourceForms = "routing-key, routing-key:WORD, header:NAME, property:NAME, json:PATH or protobuf:NUMBERS"

const (
	matchOperator = "=~"
	// maxWord is the most words that fit in a routing key's 255 bytes, if none is empty.
	maxWord = 128

	// fieldStart tells an operator from the same sign in a name or a pattern: a field follows it.
	fieldStart = `\s*(?i:(header|property|json|protobuf|v1)\s*:|routing[-_]key\b)`
)

var (
	startsWithField = regexp.MustCompile(`^` + fieldStart)
	// anyJoin also matches a join with a misspelt kind, which must not pass for part of a name.
	anyJoin        = regexp.MustCompile(`\+(` + fieldStart + `|\s*[\w-]+\s*:)`)
	badEscape      = regexp.MustCompile(`~([^01]|$)`)
	pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")
)

func hasOperator(name string) bool {
	return strings.Contains(name, matchOperator) || anyJoin.MatchString(name)
}

// SplitKeySources splits a list at its commas, apart from those inside a regular expression.
func SplitKeySources(list string) []string {
	return splitUnless(list, ",", func(before, after string) bool {
		return strings.Contains(before, matchOperator) && !startsWithField.MatchString(after)
	})
}

func splitUnless(text, separator string, belongs func(before, after string) bool) (parts []string) {
	start, end := 0, 0
	for piece := range strings.SplitSeq(text, separator) {
		if end > 0 && !belongs(text[start:end-len(separator)], piece) {
			parts, start = append(parts, text[start:end-len(separator)]), end
		}
		end += len(piece) + len(separator)
	}
	return append(parts, text[start:])
}

// maxSourceBytes bounds the work of parsing, and a layout's size in the control log.
const maxSourceBytes = 4096

// ParseKeySource reads a source as a user writes it: fields joined with +, each with an optional
// =~PATTERN. Behind "v1:" the text is read as the first release did.
func ParseKeySource(spec string) (KeySource, error) {
	if len(spec) > maxSourceBytes || !utf8.ValidString(spec) {
		return KeySource{}, fmt.Errorf("a key source must be UTF-8 text of at most %d bytes", maxSourceBytes)
	}
	if older, found := strings.CutPrefix(strings.TrimSpace(spec), v1Prefix); found {
		return parseV1(older)
	}
	return parseV2(spec)
}

func parseV2(spec string) (KeySource, error) {
	var source KeySource
	var texts []string
	for _, part := range splitUnless(spec, "+", func(_, after string) bool { return !startsWithField.MatchString(after) }) {
		field, text, err := parseField(part)
		if err != nil {
			return KeySource{}, err
		}
		source.fields, texts = append(source.fields, field), append(texts, text)
	}
	source.text = strings.Join(texts, "+")
	source.stored = v2Prefix + source.text
	if kind := source.fields[0].kind; source.hasV1Places() && (kind == fromHeader || kind == fromProperty) {
		return parseV1(source.text)
	}
	return source, nil
}

// parseField also returns the field's usual spelling, which reads the same again.
func parseField(spec string) (keyField, string, error) {
	place, expression, matches := strings.Cut(spec, matchOperator)
	field, text, err := parsePlace(place)
	switch {
	case err != nil:
		return field, "", err
	case hasOperator(text):
		return field, "", fmt.Errorf("%q joins something that is not a key source; use %s, or start with %s if it is all one name", spec, KeySourceForms, v1Prefix)
	case !matches:
		return field, text, nil
	}
	expression = strings.TrimSpace(expression)
	field.pattern, err = regexp.Compile(expression)
	if err == nil && field.pattern.NumSubexp() == 0 {
		err = errors.New("put the part that is the key in parentheses")
	}
	if err != nil {
		return field, "", fmt.Errorf("the regular expression of %q: %w", spec, err)
	}
	return field, text + matchOperator + expression, nil
}

func parsePlace(spec string) (keyField, string, error) {
	kind, name, _ := strings.Cut(spec, ":")
	kind, name = dashed(kind), strings.TrimSpace(name)
	switch {
	case kind == "routing-key" && name != "":
		word, err := strconv.Atoi(name)
		if err != nil || word < 1 || word > maxWord {
			return keyField{}, "", fmt.Errorf("%q names no word of the routing key; they are counted from 1 to %d", spec, maxWord)
		}
		return keyField{kind: fromRoutingKey, word: word}, kind + ":" + strconv.Itoa(word), nil
	case kind == "json" && strings.HasPrefix(name, "/"):
		return parsePointer(name)
	case kind == "protobuf":
		return parseFieldNumbers(name)
	}
	field, text, err := parseV1Field(spec)
	if field.kind == fromJSONPath && strings.HasPrefix(field.name, "/") {
		// The root keeps this path from being read as a JSON Pointer.
		text = "json:$." + field.name
	}
	return field, text, err
}

// parsePointer follows RFC 6901.
func parsePointer(pointer string) (keyField, string, error) {
	field := keyField{kind: fromJSONPointer}
	if badEscape.MatchString(pointer) {
		return field, "", fmt.Errorf("%q is not a JSON Pointer; in a name, write ~ as ~0 and / as ~1", pointer)
	}
	for step := range strings.SplitSeq(pointer[1:], "/") {
		field.steps = append(field.steps, gjson.Escape(pointerEscapes.Replace(step)))
	}
	return field, "json:" + pointer, nil
}

func parseFieldNumbers(path string) (keyField, string, error) {
	field := keyField{kind: fromProtobuf}
	var texts []string
	for step := range strings.SplitSeq(path, ".") {
		number, err := strconv.ParseInt(step, 10, 32)
		if err != nil || !protowire.Number(number).IsValid() {
			return field, "", fmt.Errorf("%q is not a path of protobuf field numbers, such as 1 or 1.3", path)
		}
		field.numbers, texts = append(field.numbers, protowire.Number(number)), append(texts, strconv.FormatInt(number, 10))
	}
	return field, "protobuf:" + strings.Join(texts, "."), nil
}
