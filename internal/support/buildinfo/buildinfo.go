// Package buildinfo tells which build this is.
package buildinfo

import "runtime/debug"

const module = "github.com/shardproxy/shardproxy"

// version is set in releases with
// -ldflags "-X github.com/shardproxy/shardproxy/internal/support/buildinfo.version=v1.2.3".
var version string

// Version returns the release, else the version that Go recorded, else "devel".
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, built := range append([]*debug.Module{&info.Main}, info.Deps...) {
			if built.Path == module && built.Version != "" && built.Version != "(devel)" {
				return built.Version
			}
		}
	}
	return "devel"
}
