package routing

import (
	"encoding/json"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The first release's own code wrote keys-v1.json. Neither file may change, except to gain cases.
func TestStoredKeysPlaceMessagesAsTheyDid(t *testing.T) {
	for _, file := range []string{"testdata/keys-v1.json", "testdata/keys-v2.json"} {
		var golden struct {
			Messages []wire.Message
			Layouts  []struct {
				Key json.RawMessage
				// Found and Shards have an entry for each message, on 8 shards. No key is shard -1.
				Found  []string
				Shards []int
			}
		}
		data, err := os.ReadFile(file)
		if err == nil {
			err = json.Unmarshal(data, &golden)
		}
		if err != nil || len(golden.Layouts) == 0 {
			t.Fatalf("%s: %v", file, err)
		}
		placement := (&Generation{Shards: 8}).Placement()
		for _, l := range golden.Layouts {
			var key Key
			if err := json.Unmarshal(l.Key, &key); err != nil {
				t.Fatal(err)
			}
			if again, _ := json.Marshal(key); string(again) != string(l.Key) {
				t.Errorf("%s is stored again as %s", l.Key, again)
			}
			for i, m := range golden.Messages {
				got := key.Of(&m, m.Parsed())
				if got != l.Found[i] || got != "" && placement.Shard(got) != l.Shards[i] {
					t.Errorf("%s finds %q in message %d, not %q of shard %d", l.Key, got, i, l.Found[i], l.Shards[i])
				}
			}
		}
	}
}

func TestWhichKeysTheFirstReleaseCanShare(t *testing.T) {
	for spec, want := range map[string]string{
		"routing-key": "routing-key", "json:$.a[0]": "json:a.0", "json:['/x']": "json:/x", "header:a+b": "header:a+b", "v1:json:/x": "json:/x",
		"json:/x": "", "routing-key:1": "", "header:a+header:b": "", "header:a=~(.)": "", "protobuf:1": "",
	} {
		key := keyOf(t, spec)
		older, possible := key.AsV1()
		if possible != (want != "") || possible && (older[0].stored != want || !key.IsMetBy(older)) {
			t.Errorf("%s becomes %v, %v", spec, older, possible)
		}
		// The first release took the same text for other places.
		if misread, err := parseV1(spec); err == nil && !possible && key.IsMetBy(Key{misread}) {
			t.Errorf("%s passes for %s", misread, spec)
		}
	}
}

func FuzzKeySourceSurvivesStorage(f *testing.F) {
	for _, spec := range []string{
		"routing-key", "header: a:b", "property:App_ID", "json:$.a[0]", "json:..a", "json:$.$.a", "json:. a", "json:$['a.b']",
		"routing-key:+02", "header:a+b", "header:a+ +json:/b~1", `json:a=]~(x)`, `header:a= =~ (\d+)+ + protobuf:1.03`, "json:['/x']",
		"v1:json:/x", "v1:header:a+json:b", "v1:routing-key", "json:a+]json:b", "header:a+json =~(:)",
	} {
		f.Add(spec)
	}
	f.Fuzz(func(t *testing.T, spec string) {
		source, err := ParseKeySource(spec)
		if err != nil {
			return
		}
		stored, _ := source.MarshalText()
		var back KeySource
		if err := back.UnmarshalText(stored); err != nil || !reflect.DeepEqual(back, source) {
			t.Errorf("%q is stored as %q, which reads differently: %v", spec, stored, err)
		}
		// The first release must read the same, or refuse.
		if older, err := parseV1(string(stored)); err == nil && !reflect.DeepEqual(older, source) {
			t.Errorf("the first release would misread %q", stored)
		}
		if shown := source.String(); len(shown) <= maxSourceBytes && !keyOf(t, shown).IsMetBy(Key{source}) {
			t.Errorf("%q is shown as %q, which names other places", spec, shown)
		}
		if older, possible := (Key{source}).AsV1(); possible && strings.HasPrefix(older[0].stored, v2Prefix) {
			t.Errorf("%q stays %q for the first release", spec, older[0].stored)
		}
	})
}
