package sockopt

import (
	"crypto/tls"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// LimitUnacknowledged makes writes fail once the peer has left one unanswered
// for that long. Nothing else reveals a dead link while reads are paused.
func LimitUnacknowledged(socket net.Conn, limit time.Duration) {
	set(socket, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds()))
}

// SetWakeThreshold sets how many bytes make a socket count as readable.
func SetWakeThreshold(socket net.Conn, bytes int) {
	set(socket, unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes)
}

func set(socket net.Conn, level, option, value int) {
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
	}
	if raw, err := socket.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, value) })
	}
}
