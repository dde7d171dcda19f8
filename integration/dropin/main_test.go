// Package dropin_test holds a sharded queue to what an ordinary one would do.
package dropin_test

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// policies shards each queue whose name starts with "orders", and the exchange "events".
const policies = `
- {queue: "^orders[^.]*$", key: "header:key", shards: 3, backend: %[1]s, order: %[2]q}
- {exchange: ^events$, key: "header:key", shards: 3, backend: %[1]s, order: %[2]q}`

// site is a vhost with one sidecar.
type site struct {
	*testing.T
	backend string
	vhost   *rig.VHost
	sidecar *rig.Sidecar
	// order is the policies' own, or "" for the default.
	order string
	// policies is a format, for the backend and that order.
	policies string
}

func newSite(t *testing.T, backend string, edits ...func(*site)) *site {
	s := &site{T: t, backend: backend, vhost: rig.Shared(t).NewVHost(t)}
	for _, edit := range edits {
		edit(s)
	}
	s.sidecar = s.startSidecar(nil)
	return s
}

// pipelined is for an app that holds several messages of one key.
func pipelined(s *site) { s.order = "key" }

func (s *site) startSidecar(settings map[string]any) *rig.Sidecar {
	return rig.StartSidecar(s, s.vhost, rig.SidecarOptions{Policies: fmt.Sprintf(cmp.Or(s.policies, policies), s.backend, s.order), Settings: settings})
}

// app connects through the sidecar, and direct past it.
func (s *site) app() *client    { return connect(s.T, s.sidecar.URL()) }
func (s *site) direct() *client { return connect(s.T, s.vhost.URL()) }

func (s *site) status(queue string) (found status.Queue) {
	for _, q := range s.sidecar.Status(s).Queues {
		if q.Name == queue {
			found = q
		}
	}
	return found
}

// declareSharded returns once the shards have taken over from the real queue.
func (s *site) declareSharded(app *client, queue string, arguments wire.Table) {
	s.Helper()
	app.declare(queue, arguments)
	s.awaitSharded(queue)
}

func (s *site) awaitSharded(queue string) {
	s.Helper()
	rig.Eventually(s, queue+" is sharded", func() bool {
		q := s.status(queue)
		return q.Change == nil && len(q.Generations) == 1 && q.Generations[0].Backend == s.backend
	})
}

// problem returns the cause of a problem that the status shows, or "".
func (s *site) problem(code, queue string) string {
	for _, p := range s.sidecar.Status(s).Problems {
		if p.Code == code && p.Queue == queue {
			return p.Cause
		}
	}
	return ""
}

// awaitProblem waits for a problem to show in the status and in the log.
func (s *site) awaitProblem(code, queue, words string) {
	s.Helper()
	rig.Eventually(s, fmt.Sprintf("the problem %s of %q", code, queue), func() bool {
		return strings.Contains(s.problem(code, queue), words) && strings.Contains(s.sidecar.Log(), "WARN msg="+code)
	})
}

func eachPipelinedBackend(t *testing.T, test func(*site)) { eachBackend(t, test, pipelined) }

func eachBackend(t *testing.T, test func(*site), edits ...func(*site)) {
	t.Parallel()
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(newSite(t, backend, edits...))
		})
	}
}

// table takes names and values in turn: strings, ints, bools or wire values.
func table(fields ...any) (t wire.Table) {
	for field := range slices.Chunk(fields, 2) {
		value, _ := field[1].(wire.Value)
		switch v := field[1].(type) {
		case string:
			value = wire.String(v)
		case int:
			value = wire.Long(int64(v))
		case bool:
			value = wire.Bool(v)
		}
		t = t.Append(field[0].(string), value)
	}
	return t
}

// keyed makes a message whose body is "key/number".
func keyed(exchange, routingKey, key string, number int, more ...func(*wire.Properties)) wire.Message {
	properties := wire.Properties{wire.Headers: table("key", key)}
	for _, edit := range more {
		edit(&properties)
	}
	return wire.Message{Exchange: exchange, RoutingKey: routingKey, Properties: properties.Append(nil), Body: fmt.Appendf(nil, "%s/%04d", key, number)}
}

func with(property wire.Property, value string) func(*wire.Properties) {
	return func(p *wire.Properties) { p[property] = []byte(value) }
}

func withHeaders(fields ...any) func(*wire.Properties) {
	return func(p *wire.Properties) { p[wire.Headers] = append(p[wire.Headers], table(fields...)...) }
}

// publishMany spreads numbered messages over eight keys.
func (c *client) publishMany(exchange, routingKey string, count int, more ...func(*wire.Properties)) {
	for number := range count {
		c.publish(keyed(exchange, routingKey, fmt.Sprint("k", number%8), number, more...))
	}
}

func checkOrder(t *testing.T, deliveries []delivery) {
	t.Helper()
	last := map[string]int{}
	for _, d := range deliveries {
		key, digits, _ := strings.Cut(string(d.Body), "/")
		number, err := strconv.Atoi(digits)
		rig.Check(t, "read a message's number", err)
		if before, seen := last[key]; seen && number <= before {
			t.Fatalf("%s came after number %d", d.Body, before)
		}
		last[key] = number
	}
}
