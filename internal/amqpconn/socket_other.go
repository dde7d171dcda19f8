//go:build !linux

package amqpconn

import (
	"net"
	"time"
)

// limitUnacknowledged needs a socket option that only Linux has.
func limitUnacknowledged(net.Conn, time.Duration) {}
