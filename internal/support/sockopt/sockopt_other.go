//go:build !linux

package sockopt

import (
	"net"
	"time"
)

// LimitUnacknowledged needs a socket option that only Linux has.
func LimitUnacknowledged(net.Conn, time.Duration) {}

// SetWakeThreshold is safe only where lowering it is known to wake the reader.
func SetWakeThreshold(net.Conn, int) {}
