package dropin_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// The rows of docs/compatibility.md for which the differential test allows.
const (
	rowKeyOrder      = "order-across-keys"
	rowKeyHolder     = "one-holder"
	rowGlobalQos     = "global-qos"
	rowExclusive     = "get-while-exclusive"
	rowCounts        = "counts"
	rowCommitRouting = "commit-routing"
	rowStreamPurge   = "stream-purge"
)

var allowances = []string{rowKeyOrder, rowKeyHolder, rowGlobalQos, rowExclusive, rowCounts, rowCommitRouting, rowStreamPurge}

func TestAllowancesAreDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/compatibility.md")
	rig.Check(t, "read the page", err)
	for _, row := range allowances {
		if !strings.Contains(string(page), "\n| `"+row+"` |") {
			t.Errorf("docs/compatibility.md has no row %q", row)
		}
	}
}

const (
	stepsPerSeed = 60
	// longestPause is between two looks, each of which has the sidecar count every shard.
	longestPause = 32 * time.Millisecond
)

// seeds is one seed from TEST_SEED, or the first few.
func seeds(t *testing.T) (first, count uint64) {
	switch text := os.Getenv("TEST_SEED"); {
	case text != "":
		seed, err := strconv.ParseUint(text, 10, 64)
		rig.Check(t, "TEST_SEED", err)
		return seed, 1
	case rig.Long():
		return 1, 100
	case testing.Short():
		return 1, 2
	}
	return 1, 6
}

// TestDifferential makes the same calls on an ordinary queue, straight on the
// broker, and on a sharded one. After each, the two apps must have seen the same.
func TestDifferential(t *testing.T) {
	eachPipelinedBackend(t, func(s *site) {
		first, count := seeds(s.T)
		if count > 3 && !rig.Long() {
			// Any three seeds in a row have one key, many keys and global qos, so the backends share the six.
			count = 3
			if s.backend == "quorum" {
				first += count
			}
		}
		for seed := first; seed < first+count; seed++ {
			s.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				newRun(&site{T: t, backend: s.backend, vhost: s.vhost, sidecar: s.sidecar, order: s.order}, seed, usualSetUp(s)).play()
			})
		}
	})
}

// side is one of the two apps, with names of its own.
type side struct {
	*client
	// watcher counts messages without disturbing the app's channel.
	watcher *client
	// second is another publisher, once there is one.
	second                       *client
	queue, other, dead, exchange string
	arguments                    wire.Table

	// replies holds the step's replies, as text.
	replies []string
	// tags maps the body of each unacked message to its tag.
	tags    map[string]uint64
	lastTag uint64
	// published and confirmed count since confirm.select.
	confirming bool
	published  uint64
	confirmed  map[uint64]bool
}

func newSide(t *testing.T, url, queue string, u setUp) *side {
	s := &side{client: connect(t, url), watcher: connect(t, url), queue: queue, other: queue + ".other", dead: queue + ".dead", exchange: queue + ".in"}
	s.reset()
	s.declare(s.other, nil)
	s.declare(s.dead, nil)
	s.must(&wire.ExchangeDeclare{Exchange: s.exchange, Type: u.exchangeType})
	s.must(&wire.ExchangeDeclare{Exchange: s.dead, Type: "fanout"})
	s.must(&wire.QueueBind{Queue: s.dead, Exchange: s.dead})
	s.arguments = asArguments(u.settings(byArgument, queue))
	return s
}

// asArguments turns settings, by their names in a policy, into a queue's arguments.
func asArguments(settings map[string]any) (arguments wire.Table) {
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		arguments = append(arguments, table("x-"+name, settings[name])...)
	}
	return arguments
}

func (s *side) reset() {
	s.tags, s.lastTag, s.confirming, s.published, s.confirmed = map[string]uint64{}, 0, false, 0, map[uint64]bool{}
}

func (s *side) declaration() *wire.QueueDeclare {
	return &wire.QueueDeclare{Queue: s.queue, Durable: true, Arguments: s.arguments}
}

// request records the reply to a method, unless it asks for none.
func (s *side) request(method wire.Method, noWait bool) {
	if noWait {
		s.cast(method)
		return
	}
	switch reply := s.call(method); {
	case reply == nil:
	case reply.Method() == wire.QueueDeclareOKID:
		s.replies = append(s.replies, fmt.Sprintf("declared %+v", decode[wire.QueueDeclareOK](s.client, reply)))
	case reply.Method() == wire.BasicGetOKID:
		s.replies = append(s.replies, fmt.Sprint("got, leaving ", decode[wire.BasicGetOK](s.client, reply).Messages))
	default:
		s.replies = append(s.replies, fmt.Sprintf("reply %x", reply.Payload()))
	}
}

func (s *side) send(m wire.Message) {
	if s.publish(m); s.confirming {
		s.published++
	}
}

// view is what a side has seen in one step, in a form that both share.
type view struct {
	lines []string
	// redelivered has the flag of each delivery.
	redelivered []bool
}

func (s *side) look() (v view) {
	s.sync()
	v.lines = slices.Clone(s.replies)
	for _, queue := range []string{s.queue, s.other, s.dead} {
		if reply := s.watcher.call(&wire.QueueDeclare{Queue: queue, Passive: true}); reply != nil {
			v.lines = append(v.lines, fmt.Sprintf("counts %+v", decode[wire.QueueDeclareOK](s.client, reply)))
		} else {
			v.lines = append(v.lines, s.watcher.refused(wire.NotFound).Text)
		}
	}
	if !s.sync() {
		v.lines = append(v.lines, fmt.Sprintf("closed %d %q by %x, connection %t", s.refusal.Code, s.refusal.Text, s.refusal.Cause, s.lost))
	}
	s.applyConfirms()
	v.lines = append(v.lines, fmt.Sprint("confirmed ", s.confirmed), fmt.Sprint("returned ", s.returns), fmt.Sprint("cancelled ", slices.Sorted(slices.Values(s.cancels))))
	for _, d := range slices.SortedStableFunc(slices.Values(s.deliveries), byKey) {
		v.lines = append(v.lines, fmt.Sprintf("delivered %s to %q from %q by %q with %x", d.Body, d.consumer, d.Exchange, d.RoutingKey, d.Properties))
		v.redelivered = append(v.redelivered, d.redelivered)
	}
	for i := range v.lines {
		v.lines[i] = strings.ReplaceAll(v.lines[i], s.queue, "Q")
	}
	return v
}

// byKey is the allowance rowKeyOrder: only the order within a key counts.
func byKey(a, b delivery) int { return cmp.Compare(a.headers().Text("key"), b.headers().Text("key")) }

func (s *side) applyConfirms() {
	for _, confirm := range s.confirms {
		if _, twice := s.confirmed[confirm.Tag]; twice || confirm.Tag > s.published {
			s.t.Fatalf("%s: stray confirm %+v after %d publishes", s.queue, confirm, s.published)
		}
		for tag := confirm.Tag; tag == confirm.Tag || confirm.Multiple && tag > 0; tag-- {
			if _, known := s.confirmed[tag]; !known {
				s.confirmed[tag] = confirm.Method == wire.BasicAckID
			}
		}
	}
	s.confirms = nil
}

func (v view) matches(reference view) bool {
	return slices.Equal(v.lines, reference.lines) && slices.Equal(v.redelivered, reference.redelivered)
}

// rest waits until the broker has done all that a step asked for. A count
// overtakes other work, so one alone proves nothing.
func (s *side) rest() view {
	const sameLooks = 3
	var last view
	for same := 0; same < sameLooks || s.refusal == nil && len(s.confirmed) < int(s.published); same++ {
		if v := s.look(); !v.matches(last) {
			last, same = v, 0
		}
	}
	return s.look()
}

// run is one seed's sequence.
type run struct {
	*site
	random         *rand.Rand
	plain, sharded *side
	script         []string
	state
	setUp
}

func queuesOf(seed uint64) (plain, sharded string) {
	return fmt.Sprint("plain-", seed), fmt.Sprint("orders-", seed)
}

func newRun(s *site, seed uint64, u setUp) *run {
	r := &run{site: s, random: rand.New(rand.NewPCG(seed, 0)), setUp: u}
	plain, sharded := queuesOf(seed)
	r.plain, r.sharded = newSide(s.T, s.vhost.URLAs(u.user), plain, u), newSide(s.T, s.sidecar.URLAs(u.user), sharded, u)
	r.manyKeys, r.sharesQos = seed%2 == 0, seed%3 == 0
	r.newChannel()
	r.declare()
	r.both("bind", func(s *side) {
		s.request(&wire.QueueBind{Queue: s.queue, Exchange: s.exchange, RoutingKey: u.bindingKey()}, false)
	})
	return r
}

func (r *run) play() {
	if r.crowded {
		r.expire()
	}
	for range stepsPerSeed {
		r.step()
		if r.crowded && r.oneIn(8) {
			r.publishTogether()
		}
	}
	r.drain()
	r.compareDeadLetters()
}

// both does one thing on each side and compares. It reports whether the channel is still open.
func (r *run) both(what string, do func(*side)) bool {
	r.Helper()
	r.script = append(r.script, what)
	do(r.plain)
	want := r.plain.rest()
	do(r.sharded)
	// The allowance rowCounts: counts may take a moment to be right.
	deadline := time.Now().Add(rig.Patience / 3)
	for pause := time.Millisecond; ; pause = min(2*pause, longestPause) {
		got := r.sharded.look()
		if got.matches(want) {
			break
		}
		if want = r.plain.look(); time.Now().After(deadline) {
			r.Fatalf("after\n  %s\nan ordinary queue showed\n  %s %v\nand the sharded one\n  %s %v", strings.Join(r.script, "\n  "),
				strings.Join(want.lines, "\n  "), want.redelivered, strings.Join(got.lines, "\n  "), got.redelivered)
		}
		time.Sleep(pause)
	}
	r.observe()
	open := r.plain.refusal == nil
	r.plain.endStep(&r.state)
	r.sharded.endStep(&r.state)
	if !open {
		r.newChannel()
		r.both("  (reopened)", func(*side) {})
	}
	return open
}

func (s *side) endStep(state *state) {
	for _, d := range s.deliveries {
		if s.lastTag++; d.tag != s.lastTag {
			s.t.Fatalf("%s: delivery %d has tag %d", s.queue, s.lastTag, d.tag)
		}
		if _, held := state.unacked[string(d.Body)]; held {
			s.tags[string(d.Body)] = d.tag
		}
	}
	s.replies, s.deliveries, s.returns, s.cancels = nil, nil, nil, nil
	if s.refusal != nil {
		s.reopen()
		s.reset()
	}
}
