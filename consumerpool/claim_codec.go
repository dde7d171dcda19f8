package consumerpool

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

const (
	claimsVersion = 1
	// MaxClaimsBytes is the longest encoding that DecodeClaims accepts.
	MaxClaimsBytes = 1 << 20
	// MaxClaimedUnits is the most sets that DecodeClaims accepts from one member.
	MaxClaimedUnits = 1 << 14
)

var errMalformedClaims = errors.New("claims are malformed or past a limit")

// EncodeClaims gives equal claims equal bytes: a version byte, then unsigned varints. After the number of sets
// come, for each, its key, shards, consumers, and three sets of shards (owned, active, measured), then the
// loads. A set is its size and the gaps between its shards. Shards that do not exist are left out.
func EncodeClaims(claims Claims) []byte {
	out := binary.AppendUvarint([]byte{claimsVersion}, uint64(len(claims)))
	put := func(n int) { out = binary.AppendUvarint(out, uint64(n)) }
	for _, set := range slices.Sorted(maps.Keys(claims)) {
		claim := claims[set]
		put(len(set))
		out = append(out, set...)
		put(claim.shardCount())
		put(claim.consumerCount())
		measured := claim.shardSet(slices.Collect(maps.Keys(claim.Load)))
		for _, set := range [][]int{claim.shardSet(claim.Owned), claim.shardSet(claim.Active), measured} {
			put(len(set))
			next := 0
			for _, shard := range set {
				put(shard - next)
				next = shard + 1
			}
		}
		for _, shard := range measured {
			out = binary.AppendUvarint(out, uint64(claim.Load[shard]))
		}
	}
	return out
}

// DecodeClaims reverses EncodeClaims. No bytes at all, from a member that has said nothing yet, are no claims.
func DecodeClaims(data []byte) (Claims, error) {
	claims := Claims{}
	switch {
	case len(data) == 0:
		return claims, nil
	case len(data) > MaxClaimsBytes:
		return nil, fmt.Errorf("claims of %d bytes are past the limit of %d", len(data), MaxClaimsBytes)
	case data[0] != claimsVersion:
		return nil, fmt.Errorf("claims have version %d, and this build reads version %d", data[0], claimsVersion)
	}
	d := claimDecoder{rest: data[1:]}
	sets := d.count(MaxClaimedUnits)
	for i := 0; i < sets && !d.failed; i++ {
		set := d.text()
		claims[set] = d.claim()
	}
	if d.failed || len(d.rest) > 0 || len(claims) != sets {
		return nil, errMalformedClaims
	}
	return claims, nil
}

// claimDecoder reads zeros once it has failed.
type claimDecoder struct {
	rest   []byte
	failed bool
}

func (d *claimDecoder) number(limit int64) int64 {
	n, size := binary.Uvarint(d.rest)
	if d.failed = d.failed || size <= 0 || limit < 0 || n > uint64(limit); d.failed {
		return 0
	}
	d.rest = d.rest[size:]
	return int64(n)
}

func (d *claimDecoder) count(limit int) int { return int(d.number(int64(limit))) }

func (d *claimDecoder) text() string {
	size := d.count(MaxClaimsBytes)
	if size > len(d.rest) {
		d.failed = true
		return ""
	}
	text := string(d.rest[:size])
	d.rest = d.rest[size:]
	return text
}

func (d *claimDecoder) set(shards int) []int {
	var set []int
	next := 0
	for range d.count(shards) {
		shard := next + d.count(shards-1-next)
		set, next = append(set, shard), shard+1
	}
	return set
}

func (d *claimDecoder) claim() Claim {
	claim := Claim{Shards: d.count(routing.MaxShards), Consumers: d.count(maxClaimedConsumers)}
	claim.Owned = d.set(claim.Shards)
	claim.Active = d.set(claim.Shards)
	if measured := d.set(claim.Shards); len(measured) > 0 {
		claim.Load = make(map[int]uint32, len(measured))
		for _, shard := range measured {
			claim.Load[shard] = uint32(d.number(math.MaxUint32))
		}
	}
	return claim
}
