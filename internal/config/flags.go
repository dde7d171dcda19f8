package config

import (
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// fileKey names the file, so it is the one setting that a file cannot hold.
const fileKey = "config"

// Flag describes a setting for help and shell completion.
type Flag struct {
	Name    string
	Group   Group
	Choices []string

	key, help, fallback string
	list                bool
}

// Flags lists every setting, in the order of the help.
func Flags() []Flag {
	file := Flag{Name: fileKey, Group: GroupBroker, key: fileKey, help: "YAML `FILE` of settings; flags and SHARDPROXY_ variables beat it"}
	return slices.Concat([]Flag{file}, flagsOf(GroupBroker, brokerSettings), flagsOf(GroupPolicy, policySettings),
		flagsOf(GroupPolicy, listSettings), flagsOf(GroupSidecar, sidecarSettings))
}

func flagsOf[T any](group Group, table []setting[T]) []Flag {
	flags := make([]Flag, len(table))
	for i, s := range table {
		flags[i] = Flag{Name: flagName(s.key), Group: group, Choices: s.choices, key: s.key, help: s.help, fallback: s.fallback, list: s.list}
	}
	return flags
}

func flagName(key string) string { return strings.ReplaceAll(key, "_", "-") }

// AddFlags defines a flag for each setting.
func AddFlags(set *pflag.FlagSet) {
	for _, flag := range Flags() {
		set.Var(&flagValue{Flag: flag}, flag.Name, flag.help)
	}
}

// flagValue only collects text: pflag would quote a bad value, password and all.
type flagValue struct {
	Flag
	texts []*yaml.Node
}

func (f *flagValue) String() string { return f.fallback }
func (f *flagValue) Type() string   { return "string" }

func (f *flagValue) Set(text string) error {
	f.texts = append(f.texts, scalar(text))
	return nil
}

// flagValues skips the flags that a command has defined for itself.
func flagValues(set *pflag.FlagSet) (values, error) {
	given := values{}
	if set == nil {
		return given, nil
	}
	var err error
	set.Visit(func(flag *pflag.Flag) {
		f, ours := flag.Value.(*flagValue)
		if !ours {
			return
		}
		v := value{node: f.texts[len(f.texts)-1], rank: fromFlag, source: "--" + f.Name, key: f.key}
		switch repeated := len(f.texts) > 1; {
		case repeated && f.list:
			v.node = &yaml.Node{Kind: yaml.SequenceNode, Content: f.texts}
		case repeated && slices.Contains([]string{"queue", "exchange", "policies", "arguments", fileKey}, f.key):
			// Elsewhere the last one wins, but here that would drop something silently.
			err = v.errorf("is given twice; put several policies or arguments in one YAML list or mapping")
		}
		given[f.key] = v
	})
	return given, err
}
