package origin

import (
	"reflect"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

var noon = time.UnixMilli(1_800_000_000_000)

func TestTheShorterTTLCounts(t *testing.T) {
	const none = -1
	for _, c := range []struct {
		expiration string
		queue      time.Duration
		want       Expiry
	}{
		{"", none, Expiry{}},
		{"soon", none, Expiry{}},
		{"500", none, Expiry{At: noon.UnixMilli() + 500}},
		{"500", time.Minute, Expiry{At: noon.UnixMilli() + 500}},
		{"90000", time.Minute, Expiry{At: noon.UnixMilli() + 60_000}},
		{"0", time.Minute, Expiry{At: noon.Add(transitTime).UnixMilli(), AtOnce: true}},
	} {
		var properties wire.Properties
		if c.expiration != "" {
			properties[wire.Expiration] = []byte(c.expiration)
		}
		if got := ExpiryOf(&properties, c.queue, noon); got != c.want {
			t.Errorf("%q under %s: got %+v, want %+v", c.expiration, c.queue, got, c.want)
		}
	}
}

// Stamped messages wait in shards while sidecars are upgraded.
func TestGoldenStamp(t *testing.T) {
	published := wire.Properties{wire.Expiration: []byte("90000")}
	expiry, properties := Expiry{At: noon.UnixMilli() + 60_000}, published
	expiry.Stamp(&properties, true, noon.Add(time.Second))
	if left := string(properties[wire.Expiration]); left != "59000" {
		t.Errorf("the shard is told to keep it for %s ms", left)
	}
	stored := golden(t, "stamped-v1.hex", &properties)
	if got := Unstamp(stored); got != expiry || !reflect.DeepEqual(*stored, published) {
		t.Errorf("got %+v with %q", got, *stored)
	}
}
