package proxy

import (
	"crypto/tls"
	"net"
	"syscall"
)

// setWakeThreshold sets how many bytes make a socket count as readable.
func setWakeThreshold(socket net.Conn, bytes int) {
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
	}
	if raw, err := socket.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVLOWAT, bytes)
		})
	}
}
