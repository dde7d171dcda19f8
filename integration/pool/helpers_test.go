// Package pool_test holds several sidecar processes to acting as one queue's
// consumers, through joins, crashes, freezes and lost gossip.
package pool_test

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

const queue = "orders"

func TestMain(m *testing.M) { rig.Main(m) }

// sized picks the full figure of a scenario with TEST_LONG=1.
func sized[T any](usual, full T) T {
	if rig.Long() {
		return full
	}
	return usual
}

// extra marks a parallel test that -short leaves out.
func extra(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
}

func eachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(t, backend)
		})
	}
}

type settings = map[string]any

// pool is a vhost with one sharded queue, and the history of its traffic.
type pool struct {
	*testing.T
	traffic.History
	vhost  *rig.VHost
	shards int
	policy string
	// common applies to every member.
	common  settings
	started int
}

func newPool(t *testing.T, backend string, shards int) *pool {
	return newPoolOn(t, rig.Shared(t), backend, shards)
}

func newPoolOn(t *testing.T, broker *rig.Broker, backend string, shards int) *pool {
	return &pool{
		T: t, vhost: broker.NewVHost(t), shards: shards, common: settings{},
		policy: fmt.Sprintf(`- {queue: ^orders, key: "header:key", shards: %d, backend: %s, arguments: {}}`, shards, backend),
	}
}

// pipelined is for apps that hold several messages of one key. It goes before the first start.
func (p *pool) pipelined() *pool {
	p.policy = strings.Replace(p.policy, "{queue:", "{order: key, queue:", 1)
	return p
}

// member is a sidecar with its app.
type member struct {
	*rig.Sidecar
	pool *pool
	app  *amqp.Connection
}

// start adds a member with no consumers. The first one makes the queue.
func (p *pool) start(own ...settings) *member {
	p.Helper()
	options := rig.SidecarOptions{Name: "m" + strconv.Itoa(p.started), Policies: p.policy, Settings: settings{}}
	// The port stays ours after a kill, while the survivors still try it.
	options.Settings["gossip"] = rig.FreeAddress(p)
	for _, s := range append([]settings{p.common}, own...) {
		maps.Copy(options.Settings, s)
	}
	m := &member{Sidecar: rig.StartSidecar(p, p.vhost, options), pool: p}
	m.app = m.Dial(p)
	if p.started++; p.started == 1 {
		m.declare(queue)
	}
	return m
}

// startConsuming adds members that have one consumer each.
func (p *pool) startConsuming(count int, options traffic.ConsumerOptions) ([]*member, []*traffic.Consumer) {
	p.Helper()
	members, consumers := make([]*member, count), make([]*traffic.Consumer, count)
	for i := range members {
		members[i] = p.start()
		consumers[i] = members[i].consume(options)
	}
	return members, consumers
}

func (m *member) declare(names ...string) {
	m.pool.Helper()
	for _, name := range names {
		rig.DeclareQueue(m.pool, m.app, name, nil)
	}
	m.awaitOpen(len(names))
}

func (m *member) awaitOpen(queues int) {
	m.pool.Helper()
	m.awaitStatus("the shards are open", func(s status.Pool) bool {
		return len(s.Queues) >= queues && !slices.ContainsFunc(s.Queues, func(q status.Queue) bool { return q.Change != nil })
	})
}

func (m *member) consume(options traffic.ConsumerOptions) *traffic.Consumer {
	m.pool.Helper()
	if options.Queue == "" {
		options.Queue = queue
	}
	return m.pool.Consume(m.pool, m.app, options)
}

// publisher sends to each shard in turn, under several keys.
func (m *member) publisher() *traffic.Publisher {
	const keysPerShard = 4
	keys := m.pool.keys(keysPerShard)
	return m.pool.NewPublisher(m.pool, m.app, traffic.PublisherOptions{Queue: queue, KeyOf: func(seq int) string { return keys[seq%len(keys)] }})
}

// load publishes until the returned function is called.
func (m *member) load() (stop func()) {
	halt := m.publisher().Start(m.pool, sized(100, 500))
	return func() {
		m.pool.Helper()
		rig.Check(m.pool, "publish", halt())
	}
}

// leave ends the app, then the sidecar, both cleanly.
func (m *member) leave(consumer *traffic.Consumer) {
	m.pool.Helper()
	consumer.Stop(m.pool)
	rig.Check(m.pool, "close", m.app.Close())
	m.Stop(m.pool)
}

func (p *pool) shardOf(key string) int { return int(routing.Hash(key) % uint32(p.shards)) }

// keys returns keys whose index, modulo the shard count, is their shard.
func (p *pool) keys(perShard int) []string {
	var keys []string
	for n := 0; len(keys) < perShard*p.shards; n++ {
		if key := "k" + strconv.Itoa(n); p.shardOf(key) == len(keys)%p.shards {
			keys = append(keys, key)
		}
	}
	return keys
}

// awaitCovered sends a probe to each shard, and waits until apps have them all.
func (m *member) awaitCovered() {
	m.pool.Helper()
	m.publisher().Publish(m.pool, m.pool.shards)
	m.pool.AwaitConfirmed(m.pool)
}

// awaitFlow waits until each of these consumers gets more.
func (p *pool) awaitFlow(consumers ...*traffic.Consumer) {
	p.Helper()
	for _, consumer := range consumers {
		before := consumer.Received()
		rig.Eventually(p, "a consumer gets more", func() bool { return consumer.Received() > before+p.shards })
	}
}

// finish checks no loss, order and one holder.
func (p *pool) finish() {
	p.Helper()
	p.AwaitAll(p)
	p.Check(p)
}

func (p *pool) finishWithoutRepeats() {
	p.Helper()
	p.finish()
	p.CheckNoRepeats(p)
}

func (m *member) awaitStatus(what string, holds func(status.Pool) bool) {
	m.pool.Helper()
	last, met := status.Pool{}, false
	defer func() {
		if !met {
			m.pool.Logf("the last status of %s: %+v", m.Name, last)
		}
	}()
	rig.Eventually(m.pool, what, func() bool {
		last = m.Status(m.pool)
		if met = holds(last); !met {
			time.Sleep(100 * time.Millisecond)
		}
		return met
	})
}

func namesOf(members []*member) []string {
	var names []string
	for _, m := range members {
		names = append(names, m.Name)
	}
	return slices.Sorted(slices.Values(names))
}

func namesIn(s status.Pool) []string {
	var names []string
	for _, m := range s.Members {
		names = append(names, rig.NameOf(m.Name))
	}
	return slices.Sorted(slices.Values(names))
}

// awaitPool waits until each of these members sees them all, and no other.
func awaitPool(members ...*member) {
	for _, m := range members {
		m.pool.Helper()
		m.awaitStatus(fmt.Sprint(m.Name, " sees ", namesOf(members)), func(s status.Pool) bool {
			return slices.Equal(namesIn(s), namesOf(members)) &&
				!slices.ContainsFunc(s.Problems, func(p status.PoolProblem) bool { return p.Code == "members-missing" })
		})
	}
}

// holdings counts the shards at rest on each member, over all queues.
func holdings(s status.Pool) (held map[string]int, shards int) {
	held = map[string]int{}
	for _, q := range s.Queues {
		for _, shard := range q.Generations[len(q.Generations)-1].Shards {
			if shards++; shard.Role != status.RoleDraining {
				held[rig.NameOf(shard.Holder)]++
			}
		}
	}
	return held, shards
}

// awaitShares waits until the members hold all shards in proportion to their
// weights, within one. With no weights they are equal.
func awaitShares(members []*member, weights ...int) {
	if weights == nil {
		weights = slices.Repeat([]int{1}, len(members))
	}
	total := 0
	for _, weight := range weights {
		total += weight
	}
	members[0].pool.Helper()
	members[0].awaitStatus(fmt.Sprint(namesOf(members), " share the shards as ", weights), func(s status.Pool) bool {
		held, shards := holdings(s)
		unheld := shards
		for i, m := range members {
			if off := held[m.Name]*total - shards*weights[i]; max(off, -off) >= total {
				return false
			}
			unheld -= held[m.Name]
		}
		return shards > 0 && unheld == 0
	})
}

// holders names the holder of each shard.
func (m *member) holders() []string {
	var names []string
	for _, shard := range m.Shards(m.pool, queue) {
		names = append(names, rig.NameOf(shard.Holder))
	}
	return names
}

// throughout fails as soon as something stops being so.
func throughout(t *testing.T, duration time.Duration, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(duration); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if !holds() {
			t.Fatalf("it stopped being so that %s", what)
		}
	}
}

// timed logs how long a step took. The limits that tests set are far wider.
func timed(t *testing.T, what string, step func()) {
	t.Helper()
	began := time.Now()
	step()
	t.Logf("%s after %s", what, time.Since(began).Round(time.Millisecond))
}

// journal records the deliveries of the consumers whose Decide it is.
type journal struct {
	mu         sync.Mutex
	deliveries []traffic.Delivery
}

func (j *journal) ack(d traffic.Delivery) traffic.Verdict {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.deliveries = append(j.deliveries, d)
	return traffic.Ack
}

func (j *journal) all() []traffic.Delivery {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.deliveries)
}

func (j *journal) count(matches func(traffic.Delivery) bool) int {
	count := 0
	for _, d := range j.all() {
		if matches(d) {
			count++
		}
	}
	return count
}
