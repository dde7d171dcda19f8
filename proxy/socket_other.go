//go:build !linux

package proxy

import "net"

// setWakeThreshold is safe only where lowering it is known to wake the reader.
func setWakeThreshold(net.Conn, int) {}
