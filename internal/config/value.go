package config

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/routing"
)

// rank orders the places that a value can come from; the highest counts.
type rank int

const (
	fromDefault rank = iota
	fromFile
	fromVariable
	fromFlag
)

// value is what one source says for one setting. Flags and variables become
// YAML nodes with no line, so that one parser serves all three.
type value struct {
	node *yaml.Node
	rank rank
	// source names the file, the flag or the variable.
	source string
	key    string
}

// values holds the value that counts for each key.
type values map[string]value

func scalar(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }

// at returns a part of the value.
func (v value) at(node *yaml.Node) value {
	v.node = node
	return v
}

// Error is a mistake in the settings. It never shows a password.
type Error struct {
	where  string
	reason string
}

func (e *Error) Error() string { return e.where + ": " + e.reason }

// blame says where the value stands, unless err already says so.
func (v value) blame(err error) error {
	if _, placed := errors.AsType[*Error](err); placed || err == nil {
		return err
	}
	where := v.source
	if v.node != nil && v.node.Line > 0 {
		where += " line " + strconv.Itoa(v.node.Line)
		if v.key != "" {
			where += ": " + v.key
		}
	}
	return &Error{where: where, reason: Redact(err.Error())}
}

func (v value) errorf(format string, args ...any) error { return v.blame(fmt.Errorf(format, args...)) }

var credentials = regexp.MustCompile(`(\w+://)?[^\s"/:]*:\S.*@`)

// Redact hides what may be the user and password of a URL, well-formed or not.
func Redact(text string) string { return credentials.ReplaceAllString(text, "${1}***@") }

// given reports whether a source holds something for the setting.
func (v value) given() bool {
	return v.node != nil && (v.node.Kind != yaml.ScalarNode || v.node.Value != "")
}

func (v value) exactText() (string, error) {
	if v.node.Kind != yaml.ScalarNode {
		return "", errors.New(`takes one value, not a list or a mapping; quote text that starts with [ or { or holds ": "`)
	}
	return v.node.Value, nil
}

func (v value) text() (string, error) {
	text, err := v.exactText()
	return strings.TrimSpace(text), err
}

// items returns a list's values. Text stands for a list that separate splits.
func (v value) items(separate func(string) []string) []value {
	var items []value
	for _, node := range v.list() {
		// An entry of a YAML list is never split; a repeated flag's text is.
		if node.Kind != yaml.ScalarNode || (node != v.node && node.Line > 0) {
			items = append(items, v.at(node))
			continue
		}
		for _, part := range separate(node.Value) {
			if strings.TrimSpace(part) != "" {
				items = append(items, v.at(&yaml.Node{Kind: yaml.ScalarNode, Value: part, Line: node.Line}))
			}
		}
	}
	return items
}

func (v value) list() []*yaml.Node {
	if v.node.Kind == yaml.SequenceNode {
		return v.node.Content
	}
	return []*yaml.Node{v.node}
}

// parser turns a value into a T.
type parser[T any] func(value) (T, error)

func fromText[T any](parse func(string) (T, error)) parser[T] {
	return func(v value) (parsed T, err error) {
		text, err := v.text()
		if err != nil {
			return parsed, err
		}
		return parse(text)
	}
}

func listOf[T any](parse parser[T]) parser[[]T] {
	return func(v value) ([]T, error) {
		return parseEach(v.items(func(text string) []string { return strings.Split(text, ",") }), parse)
	}
}

func parseEach[T any](items []value, parse parser[T]) ([]T, error) {
	var list []T
	for _, item := range items {
		parsed, err := parse(item)
		if err != nil {
			return nil, item.blame(err)
		}
		list = append(list, parsed)
	}
	return list, nil
}

func integer(least, most int) parser[int] {
	return fromText(func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("%q is not a whole number from %d to %d", text, least, most)
		}
		return n, nil
	})
}

func interval(least, most time.Duration) parser[time.Duration] {
	return fromText(func(text string) (time.Duration, error) {
		length, err := routing.ParseAge(text)
		switch {
		case err != nil:
			return 0, err
		case length < least:
			return 0, fmt.Errorf("%s is too short; the least is %s", text, least)
		case length > most:
			return 0, fmt.Errorf("%s is too long; the most is %s (m is minutes, M is months)", text, most)
		}
		return length, nil
	})
}

const forever = time.Duration(math.MaxInt64)

func size(least int64) parser[int64] {
	return fromText(func(text string) (int64, error) {
		bytes, err := routing.ParseSize(text)
		if err == nil && bytes < least {
			err = fmt.Errorf("%s is too small; the least is %d bytes", text, least)
		}
		return bytes, err
	})
}

func oneOf[T ~string](choices ...string) parser[T] {
	return fromText(func(text string) (T, error) {
		index := slices.IndexFunc(choices, func(choice string) bool { return folded(choice) == folded(text) })
		if index < 0 {
			return "", fmt.Errorf("%q is not one of %s", text, strings.Join(choices, ", "))
		}
		return T(choices[index]), nil
	})
}

// shortName reads a name that AMQP has to carry.
func shortName(v value) (string, error) { return v.textUpTo(math.MaxUint8) }

func groupName(v value) (string, error) { return v.textUpTo(routing.MaxGroupName) }

func (v value) textUpTo(longest int) (string, error) {
	name, err := v.text()
	if len(name) > longest {
		return "", fmt.Errorf("is longer than %d bytes", longest)
	}
	return name, err
}
