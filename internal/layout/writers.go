package layout

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// KeysV2Suffix ends the name of a writer that reads version 2 of key sources.
const KeysV2Suffix = "-k2"

// WriterName names a member in one of its sessions with the control log. The name
// carries the member's heartbeat, from which the others know how long its lease lasts.
func WriterName(member string, session int, heartbeat time.Duration) string {
	return fmt.Sprintf("%s.%d-%dms%s", member, session, heartbeat.Milliseconds(), KeysV2Suffix)
}

// MemberOf returns the member behind a writer's name.
func MemberOf(writer string) string { return writer[:max(0, strings.LastIndexByte(writer, '.'))] }

// HeartbeatOf returns the heartbeat in a writer's name. It is 0 for one of the first release.
func HeartbeatOf(writer string) time.Duration {
	var session, milliseconds int
	_, _ = fmt.Sscanf(writer[len(MemberOf(writer)):], ".%d-%dms", &session, &milliseconds)
	return time.Duration(milliseconds) * time.Millisecond
}

// Includes reports whether one of these writers is this member.
func Includes(writers []string, member string) bool {
	return slices.ContainsFunc(writers, func(writer string) bool { return MemberOf(writer) == member })
}

// Awaits reports whether a generation cannot be read to its end before this member has switched.
// Only then is a message that the member has put there sure to come before newer ones.
func (l *Layout) Awaits(generation, member string) bool {
	old := l.Leaving(generation)
	return l.Generation.ID == generation || old != nil && Includes(old.Writers, member)
}
