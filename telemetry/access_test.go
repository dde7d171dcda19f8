package telemetry

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/status"
)

const secretKey = "ann@example.com"

func reportWithKeys() status.Report {
	queue := oneQueue("orders", []status.ShardReport{{Role: status.RoleActive, Backlog: 4321}})
	queue.KeyedMessages, queue.HotKeys, queue.Blockers = 10, []status.HotKey{{Key: secretKey, Count: 9}}, []string{secretKey}
	return status.Report{Member: "a", Queues: []status.QueueReport{queue}, Problems: []status.Problem{{Code: "inlet-stalled", Cause: secretKey}}}
}

func adminPassword() string { return "hunter2" }

// visitor is a request as the server sees it. Its empty fields are a local one's.
type visitor struct{ from, to, host, header, password string }

func (v visitor) get(t *testing.T, handler http.Handler, path string) *httptest.ResponseRecorder {
	own := net.TCPAddrFromAddrPort(netip.MustParseAddrPort(cmp.Or(v.to, "127.0.0.1") + ":15680"))
	request := httptest.NewRequestWithContext(context.WithValue(t.Context(), http.LocalAddrContextKey, own), http.MethodGet, path, nil)
	request.RemoteAddr, request.Host = cmp.Or(v.from, "127.0.0.1")+":40000", cmp.Or(v.host, "127.0.0.1:15680")
	if v.header != "" {
		request.Header.Set(v.header, "x")
	}
	if v.password != "" {
		request.SetBasicAuth("anyone", v.password)
	}
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, request)
	return response
}

func handlerOf(password func() string, distrustLoopback bool) http.Handler {
	return routes(Options{Local: reportWithKeys, Readiness: reportWithKeys, Password: password, DistrustLoopback: distrustLoopback}, http.NotFoundHandler())
}

func TestKeysNeedLoopbackOrALogin(t *testing.T) {
	// The cases share handlers, so that a cached answer must not reach the wrong reader.
	open, guarded, strict := handlerOf(nil, false), handlerOf(adminPassword, false), handlerOf(adminPassword, true)
	const remote, shown, noPassword, logIn = "192.0.2.7", "", "set admin_password", "log in with"
	for name, c := range map[string]struct {
		handler http.Handler
		visitor visitor
		notice  string
	}{
		"loopback":                    {open, visitor{}, shown},
		"a forwarded port":            {open, visitor{host: "LocalHost:8080"}, shown},
		"IPv6":                        {open, visitor{from: "[::1]", to: "[::1]", host: "[::1]"}, shown},
		"loopback, with a password":   {guarded, visitor{}, shown},
		"another host":                {open, visitor{from: remote}, noPassword},
		"a login where there is none": {open, visitor{from: remote, password: "hunter2"}, noPassword},
		"a rebound name":              {open, visitor{host: "localhost.example.com:15680"}, noPassword},
		"Istio":                       {open, visitor{from: "127.0.0.6", to: "192.0.2.1"}, noPassword},
		"a reverse proxy":             {open, visitor{header: "x-forwarded-for"}, noPassword},
		"nginx":                       {open, visitor{header: "X-Real-IP"}, noPassword},
		"Linkerd":                     {open, visitor{header: "l5d-client-id"}, noPassword},
		"no login":                    {guarded, visitor{from: remote}, logIn},
		"a login":                     {guarded, visitor{from: remote, host: "example.com", header: "Via", password: "hunter2"}, shown},
		"a wrong password":            {guarded, visitor{from: remote, password: "hunter22"}, "is not the sidecar's"},
		"distrusted loopback":         {strict, visitor{}, logIn},
		"a login on that":             {strict, visitor{password: "hunter2"}, shown},
		"an empty password":           {handlerOf(func() string { return "" }, true), visitor{}, logIn},
	} {
		for path, code := range map[string]int{"/status.json": http.StatusOK, "/readyz": http.StatusServiceUnavailable} {
			response := c.visitor.get(t, c.handler, path)
			body, visible := response.Body.String(), c.notice == shown
			if response.Code != code || strings.Contains(body, secretKey) != visible || strings.Contains(body, "are hidden") == visible ||
				!strings.Contains(body, c.notice) || !strings.Contains(body, "inlet-stalled") || strings.Contains(body, "hunter2") {
				t.Errorf("%s, %s: %d %s", name, path, response.Code, body)
			}
		}
	}
}

func TestOnlyAskingToLogInIsChallenged(t *testing.T) {
	guarded, remote := handlerOf(adminPassword, false), visitor{from: "192.0.2.7"}
	for _, c := range []struct {
		handler http.Handler
		visitor visitor
		path    string
		code    int
	}{
		{guarded, remote, "/", 200}, {guarded, remote, "/healthz", 200}, {guarded, remote, "/?login", 401},
		{guarded, visitor{from: remote.from, password: "wrong"}, "/status.json?login", 401},
		{guarded, visitor{from: remote.from, password: "hunter2"}, "/?login", 200},
		{handlerOf(nil, false), remote, "/?login", 403},
	} {
		response := c.visitor.get(t, c.handler, c.path)
		if challenged := response.Header().Get("WWW-Authenticate") != ""; response.Code != c.code || challenged != (c.code == 401) {
			t.Errorf("%+v at %s: %d %v", c.visitor, c.path, response.Code, response.Header())
		}
	}
}
