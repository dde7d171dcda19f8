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
	// maxClaimedSets is the most sets that DecodeClaims accepts from one member.
	maxClaimedSets = 1 << 14
)

var errMalformedClaims = errors.New("claims are malformed or past a limit")

// EncodeClaims gives equal claims equal bytes: a version byte, then unsigned varints. After the number of sets
// come, for each, its key, shards, consumers, and three lists of shards (owned, active, measured), then the
// loads. A list is its size and the gaps between its shards. Shards that do not exist are left out.
func EncodeClaims(claims Claims) []byte {
	out := binary.AppendUvarint([]byte{claimsVersion}, uint64(len(claims)))
	put := func(n int) { out = binary.AppendUvarint(out, uint64(n)) }
	for _, set := range slices.Sorted(maps.Keys(claims)) {
		claim := claims[set]
		put(len(set))
		out = append(out, set...)
		put(claim.shardCount())
		put(claim.consumerCount())
		measured := claim.sorted(slices.Collect(maps.Keys(claim.Load)))
		for _, list := range [][]int{claim.sorted(claim.Owned), claim.sorted(claim.Active), measured} {
			put(len(list))
			next := 0
			for _, shard := range list {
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
	sets := d.count(maxClaimedSets)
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
	if d.failed || size <= 0 || limit < 0 || n > uint64(limit) {
		d.failed = true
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

func (d *claimDecoder) list(shards int) []int {
	var list []int
	next := 0
	for range d.count(shards) {
		shard := next + d.count(shards-1-next)
		list, next = append(list, shard), shard+1
	}
	return list
}

func (d *claimDecoder) claim() Claim {
	claim := Claim{Shards: d.count(routing.MaxShards), Consumers: d.count(maxClaimedConsumers)}
	claim.Owned = d.list(claim.Shards)
	claim.Active = d.list(claim.Shards)
	if measured := d.list(claim.Shards); len(measured) > 0 {
		claim.Load = make(map[int]uint32, len(measured))
		for _, shard := range measured {
			claim.Load[shard] = uint32(d.number(math.MaxUint32))
		}
	}
	return claim
}
