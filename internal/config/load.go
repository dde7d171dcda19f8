package config

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const variablePrefix = "SHARDPROXY_"

// Sources is where Load finds the settings.
type Sources struct {
	// Flags is a parsed set that went through AddFlags, or nil.
	Flags *pflag.FlagSet
	// Environ is in the form of os.Environ.
	Environ []string
	// Offline is for a command that does not reach the broker: Brokers may be
	// empty, and the files of secrets and certificates need not exist.
	Offline bool
}

// Load reads and checks the settings. A flag beats a variable, which beats the
// file. A mistake is an *Error.
func Load(sources Sources) (*Config, error) {
	given, err := gather(sources)
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	d := &draft{Config: Config{Name: host, StreamPort: streamPort}, given: given, offline: sources.Offline}
	if err := d.addLonePolicy(); err != nil {
		return nil, err
	}
	if err := applyAll(slices.Concat(brokerSettings, sidecarSettings, listSettings), d, given); err != nil {
		return nil, err
	}
	if len(d.Brokers) == 0 && !d.offline {
		return nil, &Error{where: "broker", reason: "not set; give --broker amqp://user:password@host:5672/, SHARDPROXY_BROKER or --config FILE"}
	}
	if err := d.guessManagement(); err != nil {
		return nil, err
	}
	if err := d.setAdminPassword(); err != nil {
		return nil, err
	}
	if err := d.setListenTLS(); err != nil {
		return nil, err
	}
	if err := d.setBrokerTLS(); err != nil {
		return nil, err
	}
	return &d.Config, nil
}

// FromArgs loads the settings from the flags of `shardproxy run`, and reads no
// variables.
func FromArgs(args ...string) (*Config, error) {
	flags := pflag.NewFlagSet("shardproxy", pflag.ContinueOnError)
	AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		return nil, FlagError(err)
	}
	if flags.NArg() > 0 {
		return nil, &Error{where: "flags", reason: "a value has no flag before it"}
	}
	return Load(Sources{Flags: flags})
}

// FlagError words a mistake of pflag's without the value that came with it.
func FlagError(err error) error {
	reason, _, _ := strings.Cut(Redact(err.Error()), "=")
	if name, unknown := strings.CutPrefix(reason, "unknown flag: --"); unknown {
		if near := nearest(name, allKeys()); near != "" {
			reason += "; did you mean --" + flagName(near) + "?"
		}
	}
	return &Error{where: "flags", reason: reason}
}

func allKeys() []string {
	var keys []string
	for _, flag := range Flags() {
		keys = append(keys, flag.key)
	}
	return keys
}

func gather(sources Sources) (values, error) {
	given, err := variableValues(sources.Environ)
	if err != nil {
		return nil, err
	}
	flags, err := flagValues(sources.Flags)
	if err != nil {
		return nil, err
	}
	maps.Copy(given, flags)
	if !given[fileKey].given() {
		return given, nil
	}
	file, err := fileValues(given[fileKey])
	if err != nil {
		return nil, err
	}
	maps.Copy(file, given)
	return file, nil
}

func fileValues(path value) (values, error) {
	text, err := readFile(path)
	if err != nil {
		return nil, err
	}
	root, err := parseYAML(text, value{rank: fromFile, source: path.node.Value})
	if err != nil || !root.given() {
		return values{}, err
	}
	return root.fields(among(slices.DeleteFunc(allKeys(), func(key string) bool { return key == fileKey })))
}

// serviceLink matches what Kubernetes injects for a Service named shardproxy
// or shardproxy-something, such as SHARDPROXY_STREAM_PORT=tcp://10.0.0.1:5552.
var serviceLink = regexp.MustCompile(`^\w*(_SERVICE_(HOST|PORT\w*)=|_PORT_\d+_(TCP|UDP|SCTP)\w*=|_PORT=(tcp|udp|sctp)://)`)

func variableValues(environ []string) (values, error) {
	given, keys := values{}, allKeys()
	for _, variable := range environ {
		name, text, _ := strings.Cut(variable, "=")
		word, ours := strings.CutPrefix(name, variablePrefix)
		if !ours || text == "" || serviceLink.MatchString(variable) {
			continue
		}
		v := value{node: scalar(text), rank: fromVariable, source: name, key: strings.ToLower(word)}
		if !slices.Contains(keys, v.key) {
			if near := nearest(word, keys); near != "" {
				return nil, v.errorf("unknown variable; did you mean %s%s?", variablePrefix, strings.ToUpper(near))
			}
			return nil, v.errorf("unknown variable; `shardproxy run --help` lists the settings")
		}
		given[v.key] = v
	}
	return given, nil
}
