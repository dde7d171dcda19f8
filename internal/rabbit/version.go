package rabbit

import (
	"context"
	"fmt"
)

// Version is a release of RabbitMQ. One that cannot be read is the zero Version.
type Version struct{ Major, Minor int }

// ParseVersion reads what the broker says of itself, such as "4.2.5".
func ParseVersion(text string) Version {
	var v Version
	_, _ = fmt.Sscanf(text, "%d.%d", &v.Major, &v.Minor)
	return v
}

// AtLeast reports whether the version is this release or a later one.
func (v Version) AtLeast(major, minor int) bool {
	return v.Major > major || v.Major == major && v.Minor >= minor
}

// Version connects, unless it has before, and returns the broker's version.
func (t *Topology) Version(ctx context.Context) (Version, error) {
	var err error
	if t.version.Load() == nil {
		_, err = t.connect(ctx)
	}
	return t.LastVersion(), err
}

// LastVersion is the broker's version when it was last reached.
func (t *Topology) LastVersion() Version {
	if version := t.version.Load(); version != nil {
		return *version
	}
	return Version{}
}
