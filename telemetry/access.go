package telemetry

import (
	"crypto/sha256"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// loginParameter in a URL asks for a challenge, without which a browser shows no prompt.
const loginParameter = "login"

// proxyHeaders start the names of what reverse proxies and service meshes add.
var proxyHeaders = []string{"Forwarded", "Via", "X-Forwarded-", "X-Real-Ip", "X-Envoy-", "L5d-"}

// access decides who sees keys and message content.
type access struct {
	password         func() string
	distrustLoopback bool
}

// whyHidden returns "" for a request that may see keys, and else how to see them.
func (a access) whyHidden(r *http.Request) string {
	if a.loggedIn(r) || !a.distrustLoopback && isLocal(r) {
		return ""
	}
	const hidden = "Keys, and texts that may quote a message, are hidden. "
	_, _, tried := r.BasicAuth()
	switch {
	case a.password == nil && a.distrustLoopback:
		return hidden + "To see them, set admin_password on the sidecar and log in."
	case a.password == nil:
		return hidden + "To see them, ask at localhost on the sidecar's own host, or set admin_password there and log in."
	case tried:
		return hidden + "The password that was sent is not the sidecar's admin_password."
	}
	return hidden + "To see them, log in with the sidecar's admin_password; commands take --admin-password-file."
}

// loggedIn takes any user name. Digests keep the password's length secret too.
func (a access) loggedIn(r *http.Request) bool {
	_, sent, _ := r.BasicAuth()
	if a.password == nil || sent == "" {
		return false
	}
	got, want := sha256.Sum256([]byte(sent)), sha256.Sum256([]byte(a.password()))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1
}

// challenge answers a request that asks to log in and has not, and reports whether it did.
func (a access) challenge(w http.ResponseWriter, r *http.Request) bool {
	switch {
	case !r.URL.Query().Has(loginParameter) || a.whyHidden(r) == "":
		return false
	case a.password == nil:
		reply(w, http.StatusForbidden, a.whyHidden(r))
	default:
		w.Header().Set("WWW-Authenticate", `Basic realm="shardproxy", charset="UTF-8"`)
		reply(w, http.StatusUnauthorized, "Log in with any user name and the sidecar's admin_password.")
	}
	return true
}

// isLocal reports whether the client itself is on this host. The peer's address
// alone does not tell: Istio dials the pod's address from 127.0.0.6, other proxies
// dial loopback, and so does a browser on a site whose name was rebound to it.
func isLocal(r *http.Request) bool {
	for name := range r.Header {
		if slices.ContainsFunc(proxyHeaders, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			return false
		}
	}
	own, known := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return known && isLoopback(own.String()) && isLoopback(r.RemoteAddr) && isLoopback(r.Host)
}

func isLoopback(address string) bool {
	host := (&url.URL{Host: address}).Hostname()
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || strings.EqualFold(host, "localhost")
}
