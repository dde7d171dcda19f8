package proxy

import (
	"net"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// loopbackUser is the account that brokers accept from their own host only.
const loopbackUser = "guest"

func isLoopback(address net.Addr) bool {
	tcp, ok := address.(*net.TCPAddr)
	return ok && tcp.IP.IsLoopback()
}

// checkLogin refuses a login that would work only because the broker sees the
// sidecar in place of the app: its certificate, or its loopback address.
func checkLogin(mechanism, response string, passesAsLocal bool) error {
	var reason string
	switch {
	case strings.EqualFold(mechanism, "EXTERNAL"):
		reason = "EXTERNAL would log in with shardproxy's certificate; use a password or a token"
	case passesAsLocal && mayBeLoopbackUser(mechanism, response):
		reason = "user 'guest' can only connect via localhost"
	default:
		return nil
	}
	refusal := wire.Errorf(wire.AccessRefused, "Login was refused using authentication mechanism %s: %s", mechanism, reason)
	refusal.Cause = wire.ConnectionStartOKID
	return refusal
}

func mayBeLoopbackUser(mechanism, response string) bool {
	switch strings.ToUpper(mechanism) {
	case "PLAIN":
		fields := strings.Split(response, "\x00")
		return slices.Contains(fields[:min(len(fields), 2)], loopbackUser)
	case "AMQPLAIN":
		for name, value := range wire.Table(response).All() {
			if string(name) == "LOGIN" && string(value.Data) == loopbackUser {
				return true
			}
		}
		return false
	case "ANONYMOUS":
		return true
	}
	return response == loopbackUser
}
