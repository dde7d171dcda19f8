package status

import (
	"encoding/json"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func member(name string, consumers, idle int, shards ...ShardReport) Report {
	return Report{Member: name, Ready: true, Queues: []QueueReport{{
		VHost: "/", Name: "orders", Order: "key", Consumers: consumers, IdleConsumers: idle,
		Generations: []GenerationReport{{ID: "g", Backend: "quorum", Shards: shards}},
	}}}
}

func withKeys(r Report, total uint64, keys ...HotKey) Report {
	r.Queues[0].KeyedMessages, r.Queues[0].HotKeys = total, keys
	return r
}

func TestMergeMatchesTheGoldenDocumentInAnyOrder(t *testing.T) {
	reports := []Report{
		withKeys(member("a", 1, 0, ShardReport{Name: "s0", Role: RoleOwner, Published: 5, Backlog: 40}), 10, HotKey{"k\xff", 0, 3}),
		withKeys(member("b", 2, 1, ShardReport{Name: "s0", Role: RoleActive, Published: 7, Backlog: 40, Buffered: 2, Unacked: 1, OldestSeconds: 4}),
			20, HotKey{"other", 0, 5}, HotKey{"k\ufffd", 0, 4}),
		member("c", 0, 0, ShardReport{Name: "s0", Role: RoleNone, Published: 1, Backlog: -1}),
	}
	reports[0].Problems = []Problem{{Code: "not-sharded", Cause: "exclusive"}}
	reports[2].Problems, reports[2].Members = reports[0].Problems, 4
	pool := Merge(reports)
	got, _ := json.MarshalIndent(pool, "", "  ")
	if want, _ := os.ReadFile("testdata/pool-v1.json"); string(got) != strings.TrimSpace(string(want)) {
		t.Errorf("got\n%s", got)
	}
	if again := Merge([]Report{reports[2], reports[1], reports[0], reports[1]}); !reflect.DeepEqual(again, pool) {
		t.Errorf("order or a repeat changed the result: %+v", again)
	}
}

func TestHealth(t *testing.T) {
	for _, c := range []struct {
		consumers int
		shard     ShardReport
		want      Health
		problem   string
	}{
		{1, ShardReport{Role: RoleOwner}, HealthOK, ""},
		{1, ShardReport{Role: RoleActive, Backlog: 999}, HealthOK, ""},
		{1, ShardReport{Role: RoleActive, Backlog: 999, Unacked: 1}, HealthLagging, ""},
		{1, ShardReport{Role: RoleDraining, Unacked: 1, OldestSeconds: 31}, HealthLagging, ""},
		{1, ShardReport{Role: RoleActive, Unacked: 1, BlockedSeconds: 95}, HealthBlocked, "shard 0 (1m35s on a)"},
		{1, ShardReport{Role: RoleActive, Unacked: 1, BlockedSeconds: 95, BlockedAt: "b"}, HealthBlocked, "shard 0 (1m35s on b)"},
		{1, ShardReport{Role: RoleOwner, Backlog: 1}, HealthUnread, "nobody reads shard 0"},
		{1, ShardReport{Role: RoleStandby, Backlog: 1}, HealthUnread, "nobody reads shard 0"},
		{1, ShardReport{Role: RoleNone, Backlog: -1}, HealthUnread, "nobody reads shard 0"},
		{1, ShardReport{Role: RoleNone, Drained: true, Backlog: 1}, HealthUnread, "nobody reads shard 0"},
		{1, ShardReport{Role: RoleGated, Backlog: 1}, HealthGated, ""},
		{1, ShardReport{Role: RoleNone, Drained: true}, HealthDrained, ""},
		{0, ShardReport{Role: RoleNone, Backlog: 1}, HealthNoConsumers, "no consumers"},
		{0, ShardReport{Role: RoleNone}, HealthIdle, ""},
	} {
		pool, causes := Merge([]Report{member("a", c.consumers, 0, c.shard)}), ""
		for _, problem := range pool.Problems {
			causes += problem.Cause
		}
		got := pool.Queues[0].Generations[0].Shards[0].Health
		if got != c.want || !strings.Contains(causes, c.problem) || (causes == "") != (c.problem == "") {
			t.Errorf("%d consumers, %+v: got %s %q, want %s %q", c.consumers, c.shard, got, causes, c.want, c.problem)
		}
	}
}

func TestAdvice(t *testing.T) {
	behind, calm := ShardReport{Role: RoleActive, Backlog: 5000}, ShardReport{Role: RoleActive, Published: 100}
	busy, standby := ShardReport{Role: RoleActive, Published: 5000}, ShardReport{Role: RoleStandby}
	unordered := withKeys(member("a", 16, 0, behind), 100, HotKey{"buyer", 0, 90})
	unordered.Queues[0].Order = "none"
	lending := ShardReport{Role: RoleActive, Backlog: 5000, Lent: 100, Loans: map[string]int{"b": 1}}
	weighted := member("a", 1, 0, busy, calm, calm)
	weighted.Queues[0].Generations[0].Weights = []int{50, 1, 1}
	const finer = "finer-key shardproxy reshard orders --broker URL --key SPEC --finer"
	for name, c := range map[string]struct {
		reports []Report
		want    string
	}{
		"even":             {[]Report{member("a", 1, 0, busy, busy)}, ""},
		"weighted":         {[]Report{weighted}, ""},
		"one hot key":      {[]Report{withKeys(member("a", 16, 0, behind, calm), 100, HotKey{"buyer", 0, 60})}, finer},
		"too few keys":     {[]Report{member("a", 16, 12, behind)}, finer},
		"all busy":         {[]Report{withKeys(member("a", 4, 0, behind, calm), 100, HotKey{"buyer", 0, 2})}, "more-consumers "},
		"no order":         {[]Report{unordered}, "more-consumers "},
		"idle elsewhere":   {[]Report{member("a", 4, 0, behind, standby), member("b", 4, 4, standby, calm)}, "more-shards shardproxy reshard orders --broker URL --shards 4"},
		"lent, all busy":   {[]Report{member("a", 4, 0, lending), member("b", 4, 1, standby)}, "more-consumers "},
		"lent, few keys":   {[]Report{member("a", 1, 0, lending), member("b", 4, 3, standby)}, finer},
		"uneven, many":     {[]Report{member("a", 1, 0, busy, calm, calm)}, "more-shards shardproxy reshard orders --broker URL --shards 6"},
		"uneven, from one": {[]Report{withKeys(member("a", 1, 0, busy, calm, calm), 100, HotKey{"buyer", 0, 90})}, finer},
	} {
		got := ""
		if advice := Merge(c.reports).Queues[0].Advice; advice != nil {
			got = string(advice.Remedy) + " " + advice.Command
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestLayoutChangeSeenAtDifferentPaces(t *testing.T) {
	old := GenerationReport{ID: "old", Shards: []ShardReport{{Drained: true}, {Role: RoleActive, Backlog: 9}}}
	next := GenerationReport{ID: "new", Shards: []ShardReport{{Role: RoleGated}}}
	for _, first := range [][]GenerationReport{{old}, {next}, {old, next}} {
		a, b := member("a", 1, 0), member("b", 1, 0)
		a.Queues[0].Generations, b.Queues[0].Generations = first, []GenerationReport{old, next}
		a.Queues[0].Blockers, b.Queues[0].Blockers = []string{"alarm"}, []string{"alarm"}
		want := &Change{From: []string{"old"}, To: "new", Shards: 2, Drained: 1, Remaining: 9, Blockers: []string{"alarm"}}
		if got := Merge([]Report{a, b}).Queues[0].Change; !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v", got)
		}
	}
}

func TestCommandsReachTheShellWithTheNameIntact(t *testing.T) {
	for _, name := range []string{"a b", "it's", "$(echo x)", "`echo x`;*", "line\nbreak\x1b[2J", "\xff", "-x", "~", "é"} {
		command := reshardCommand(name, "--shards 2")
		output, err := exec.CommandContext(t.Context(), "bash", "-c", `shardproxy() { printf '%s\0' "$@"; }; `+command).Output()
		args := strings.Split(string(output), "\x00")
		if at := slices.Index(args, name); err != nil || at < 0 || (name[0] == '-' && args[at-1] != "--") {
			t.Errorf("%s gives %q, %v", command, args, err)
		}
	}
}
