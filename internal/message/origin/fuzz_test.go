package origin

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// An app can send any x-death, and any cluster-id. A dead letter must still be well formed, and come back with its history.
func FuzzDeadLetter(f *testing.F) {
	m, properties := sample()
	f.Add(properties[wire.Headers], []byte{})
	carrier.Show(&m, &properties, false)
	f.Add(properties[wire.Headers], properties[wire.ClusterID])
	f.Add([]byte(wire.Table{}.Append(deathsHeader, wire.Array(wire.Long(1), death("orders", Rejected, -1))).Append("CC", wire.Long(1))), []byte("sp1:*"))
	f.Add([]byte(wire.Table{}.Append(deathsHeader, wire.String("no list")).Append(firstDeathPrefix+"queue", wire.Bool(true))), []byte("theirs"))
	f.Fuzz(func(t *testing.T, headers, clusterID []byte) {
		if wire.Table(headers).Validate() != nil || len(clusterID) > wire.MaxShortString {
			return
		}
		m, properties := wire.Message{Exchange: "shop", RoutingKey: "key"}, wire.Properties{wire.Headers: headers}
		if len(clusterID) > 0 {
			properties[wire.ClusterID] = clusterID
		}
		revived := properties
		Revive(&wire.Message{}, &revived)
		carrier.Unwrap(&m, &properties, true)
		carrier.Cycle(&properties)

		carrier.RecordDeath(&m, &properties, Rejected, time.Unix(1, 0))
		recorded := Deaths(&properties)
		if recorded[0].Queue != carrier.Queue || recorded[0].Reason != Rejected {
			t.Fatalf("the newest death is %+v", recorded[0])
		}
		carrier.Show(&m, &properties, false)
		for _, p := range []*wire.Properties{&revived, &properties} {
			if err := wire.ParseProperties(p.Append(nil), new(wire.Properties)); err != nil || p.Headers().Validate() != nil {
				t.Fatalf("the broker would refuse %q: %v", p.Append(nil), err)
			}
		}
		if shown := Deaths(&properties); !slices.Equal(shown, recorded) {
			t.Fatalf("%+v is shown as %+v", recorded, shown)
		}
		// RabbitMQ 4 forgets a published history when the message dies again.
		properties.SetHeaders(properties.Headers().Filter(func(name []byte) bool { return !isHistory(name) }))
		carrier.Unwrap(&m, &properties, true)
		if back := Deaths(&properties); !slices.Equal(back, recorded) {
			t.Errorf("%+v comes back as %+v", recorded, back)
		}
	})
}

func FuzzExpiryStamp(f *testing.F) {
	now := time.UnixMilli(1_700_000_000_000)
	stamped := wire.Properties{}
	Expiry{At: 1, AtOnce: true}.Stamp(&stamped, true, now)
	f.Add(stamped[wire.Headers], "60000", true)
	f.Add([]byte{}, "0", false)
	f.Add([]byte(wire.Table{}.Append(ExpiryHeader, wire.Long(1))), "9223372036854775807", true)
	f.Fuzz(func(t *testing.T, headers []byte, expiration string, forQueue bool) {
		if wire.Table(headers).Validate() != nil {
			return
		}
		// Anybody can put a stamp on a message for an inlet.
		properties := wire.Properties{wire.Headers: headers}
		Unstamp(&properties)
		if len(properties[wire.Expiration]) > wire.MaxShortString || properties.Headers().Validate() != nil {
			t.Fatalf("%q leaves %q", headers, properties)
		}
		ttl, valid := ParseExpiration([]byte(expiration))
		if !valid || len(expiration) > wire.MaxShortString {
			return
		}
		Strip(&properties)
		properties[wire.Expiration] = []byte(expiration)
		before, want := bytes.Clone(properties.Headers()), ExpiryOf(&properties, -1, now)
		want.Stamp(&properties, forQueue, now)
		got := Unstamp(&properties)
		if !reflect.DeepEqual(got, want) || got.Passed(now.Add(ttl)) || string(properties[wire.Expiration]) != expiration || !bytes.Equal(properties.Headers(), before) {
			t.Errorf("%q is stamped as %+v, and read as %+v with %q", expiration, want, got, properties)
		}
	})
}
