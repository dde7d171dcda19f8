package sockopt

import (
	"net"
	"time"
)

// Gather lets input pile up for a while. The kernel would otherwise wake the process for each packet, up to so many bytes.
func Gather(socket net.Conn, bytes int, pause time.Duration) {
	SetWakeThreshold(socket, bytes)
	time.Sleep(pause)
	SetWakeThreshold(socket, 1)
}
