package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Limits on a YAML text. Nodes are counted with aliases written out.
const (
	maxFileSize = 1 << 20
	maxNesting  = 16
	maxNodes    = 100_000
)

// A password that starts with * is read as an alias, which the error would show.
var unknownAnchor = regexp.MustCompile(`unknown anchor '.*' referenced`)

// parseYAML returns the text's one document with its aliases written out.
func parseYAML(text []byte, origin value) (value, error) {
	root := origin.at(scalar(""))
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil {
			reason := unknownAnchor.ReplaceAllString(err.Error(), "an alias has no anchor; quote text that starts with *")
			return root, origin.errorf("not valid YAML: %s (usual causes: a tab, a non-breaking space, a pasted code fence, text that needs quotes)", strings.TrimPrefix(reason, "yaml: "))
		}
		budget := maxNodes
		node, err := expand(origin.at(document.Content[0]), maxNesting, &budget)
		switch next := origin.at(node); {
		case err != nil:
			return root, err
		case next.given() && root.given():
			return root, next.errorf("a second YAML document starts here; keep all settings in one")
		case next.given():
			root = next
		}
	}
}

func expand(v value, depth int, budget *int) (*yaml.Node, error) {
	node := *v.node
	if node.Kind == yaml.AliasNode {
		node = *node.Alias
	}
	*budget--
	switch tag := node.ShortTag(); {
	case depth == 0:
		return nil, v.errorf("values nest deeper than %d levels", maxNesting)
	case *budget < 0:
		return nil, v.errorf("there are more than %d values, with aliases written out", maxNodes)
	case !strings.HasPrefix(tag, "!!") || tag == "!!binary":
		return nil, v.errorf("YAML tags are not supported; quote text that starts with an exclamation mark")
	case tag == "!!null":
		node.Value = ""
	}
	node.Content = slices.Clone(node.Content)
	for i, child := range node.Content {
		var err error
		node.Content[i], err = expand(v.at(child), depth-1, budget)
		if err != nil {
			return nil, err
		}
	}
	return &node, nil
}

// structured reads the text of a flag or a variable as YAML.
func (v value) structured() (value, error) {
	if v.node.Kind != yaml.ScalarNode || (v.node.Line > 0 && v.rank == fromFile) {
		return v, nil
	}
	return parseYAML([]byte(v.node.Value), v.at(nil))
}

// fields returns a mapping's values under the keys that canonical gives them.
// As YAML has it, a mapping's own keys beat those that << merges in.
func (v value) fields(canonical func(string) (string, error)) (values, error) {
	if v.node.Kind != yaml.MappingNode {
		return nil, v.errorf(`expected "key: value" pairs, with a space after each colon`)
	}
	fields, lines := values{}, map[string]int{}
	for pair := range slices.Chunk(v.node.Content, 2) {
		name, field := v.at(pair[0]), v.at(pair[1])
		name.key = ""
		if name.node.ShortTag() == "!!merge" {
			if err := field.mergeInto(fields, canonical); err != nil {
				return nil, err
			}
			continue
		}
		var err error
		field.key, err = canonical(name.node.Value)
		if err != nil {
			return nil, name.blame(err)
		}
		if line, repeated := lines[field.key]; repeated {
			return nil, name.errorf("%s is already set on line %d", field.key, line)
		}
		fields[field.key], lines[field.key] = field, name.node.Line
	}
	return fields, nil
}

func (v value) mergeInto(fields values, canonical func(string) (string, error)) error {
	for _, node := range v.list() {
		merged, err := v.at(node).fields(canonical)
		if err != nil {
			return err
		}
		for key, field := range merged {
			if _, set := fields[key]; !set {
				fields[key] = field
			}
		}
	}
	return nil
}

// among accepts any spelling of the keys.
func among(keys []string) func(string) (string, error) {
	return func(written string) (string, error) {
		word := folded(written)
		if index := slices.IndexFunc(keys, func(key string) bool { return folded(key) == word }); index >= 0 {
			return keys[index], nil
		}
		if near := nearest(written, keys); near != "" {
			return "", fmt.Errorf("unknown key %q; did you mean %s?", shownKey(written), near)
		}
		return "", fmt.Errorf("unknown key %q; `shardproxy run --help` lists the settings", shownKey(written))
	}
}
