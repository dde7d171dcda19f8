package routing

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestHashVectors(t *testing.T) {
	text, err := os.ReadFile("testdata/hash-vectors.json")
	if err != nil {
		t.Fatal(err)
	}
	var file struct {
		Vectors []struct {
			Key       string
			Hash      uint32
			Partition map[int]int
		}
	}
	if err := json.Unmarshal(text, &file); err != nil || len(file.Vectors) == 0 {
		t.Fatalf("no vectors: %v", err)
	}
	for _, vector := range file.Vectors {
		if got := Hash(vector.Key); got != vector.Hash {
			t.Errorf("Hash(%q) = %d, want %d", vector.Key, got, vector.Hash)
		}
		for shards, want := range vector.Partition {
			if got := (&Generation{Shards: shards}).Placement().Shard(vector.Key); got != want {
				t.Errorf("%q of %d lands on %d, want %d", vector.Key, shards, got, want)
			}
		}
	}
}

func TestWeightsShareTheKeys(t *testing.T) {
	placement := (&Generation{Shards: 3, Weights: []int{2, 1, 1}}).Placement()
	var keyed, keyless [3]int
	for n := range 3000 {
		keyed[placement.Shard(strconv.Itoa(n))]++
		keyless[placement.Spread(uint32(n))]++
	}
	for shard, want := range []int{1500, 750, 750} {
		if keyless[shard] != want || keyed[shard] < want-75 || keyed[shard] > want+75 {
			t.Errorf("shard %d has %d keyed and %d keyless, want %d", shard, keyed[shard], keyless[shard], want)
		}
	}
}

func TestBindingKeysBeatTheHash(t *testing.T) {
	keys := []string{"amer", "emea", "apac"}
	placement := (&Generation{Shards: 3, BindingKeys: keys}).Placement()
	for want, key := range append(keys, "abc") {
		if got := placement.Shard(key); got != want%3 {
			t.Errorf("%s lands on %d, want %d", key, got, want%3)
		}
	}
}

func randomShards(random *rand.Rand) *Generation {
	g := &Generation{Backend: Classic, Shards: 1 + random.IntN(12), Key: ByRoutingKey()}
	for range g.Shards * random.IntN(2) {
		g.Weights = append(g.Weights, 1+random.IntN(3))
	}
	return g
}

func TestUnblockedAgreesWithTryingEveryHash(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		old, next, drained := randomShards(random), randomShards(random), random.Uint32()|random.Uint32()
		isDrained := func(shard int) bool { return drained>>shard&1 == 1 }
		from, to := old.Placement(), next.Placement()
		want := slices.Repeat([]bool{true}, next.Shards)
		for hash := range uint32(len(from.slots) * len(to.slots)) {
			want[to.Spread(hash)] = want[to.Spread(hash)] && isDrained(from.Spread(hash))
		}
		if got := Unblocked(old, next, isDrained); !slices.Equal(got, want) {
			t.Fatalf("%+v to %+v, drained %b: got %v, want %v", old, next, drained, got, want)
		}
	}
}

func TestUnrelatedPlacementsWaitForEveryOldShard(t *testing.T) {
	for what, change := range map[string]func(*Generation){
		"key":          func(g *Generation) { g.Key = keyOf(t, "header:id") },
		"plugin":       func(g *Generation) { g.Backend = Plugin },
		"binding keys": func(g *Generation) { g.BindingKeys = []string{"a", "b"} },
	} {
		usual := Generation{Backend: Classic, Shards: 2, Key: ByRoutingKey()}
		other := usual
		change(&other)
		first := func(shard int) bool { return shard == 0 }
		if open := append(Unblocked(&usual, &other, first), Unblocked(&other, &usual, first)...); slices.Contains(open, true) {
			t.Errorf("%s: %v", what, open)
		}
	}
}

func TestGenerationValidate(t *testing.T) {
	for want, change := range map[string]func(*Generation){
		"shards must":     func(g *Generation) { g.Shards = MaxShards + 1 },
		"key is needed":   func(g *Generation) { g.Key = nil },
		"prefetch must":   func(g *Generation) { g.Prefetch = 0 },
		"take no weights": func(g *Generation) { g.Backend, g.Weights = Stream, []int{1, 1} },
		"1 weights":       func(g *Generation) { g.Weights = []int{1} },
		"a weight must":   func(g *Generation) { g.Weights = []int{1, 0} },
		"1 queues":        func(g *Generation) { g.Queues = []string{"a"} },
		"3 binding keys":  func(g *Generation) { g.BindingKeys = []string{"a", "b", "c"} },
	} {
		g := Generation{Backend: Classic, Shards: 2, Key: ByRoutingKey(), Prefetch: DefaultPrefetch(2)}
		if err := g.Validate(); err != nil {
			t.Fatal(err)
		}
		change(&g)
		if err := g.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestShardNamesAndStems(t *testing.T) {
	g := Generation{Shards: 2, Base: Stem("orders") + "id"}
	if got := g.ShardNames(); !slices.Equal(got, []string{"shardproxy.q.orders.id-0", "shardproxy.q.orders.id-1"}) {
		t.Error(got)
	}
	if g.Queues = []string{"a", "b"}; !slices.Equal(g.ShardNames(), g.Queues) {
		t.Error(g.ShardNames())
	}
	if got, want := Stem("a"+strings.Repeat("é", 127)), "shardproxy.q.a"+strings.Repeat("é", 89)+"."; got != want {
		t.Errorf("a long name is not cut between characters: %q", got)
	}
}
