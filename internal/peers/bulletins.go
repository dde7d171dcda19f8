package peers

import (
	"strings"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// A bulletin is a small value that a member shows to the whole pool. It travels as the name
// of a claim on no shards, which every release passes over.

const (
	bulletinPrefix = "bulletin/"
	// maxBulletinBytes keeps bulletins from crowding out the claims. A larger one is not shown.
	maxBulletinBytes = 32 << 10
)

// SetBulletin replaces this member's bulletin with a key, which has no space in it. Nil removes it.
func (p *Pool) SetBulletin(key string, value []byte) {
	if value == nil {
		p.bulletins.Delete(key)
	} else if len(value) <= maxBulletinBytes {
		p.bulletins.Store(key, value)
	}
	p.Rebalance()
}

func (p *Pool) addBulletins(claims consumerpool.Claims) {
	for key, value := range p.bulletins.Range {
		claims[bulletinPrefix+key.(string)+" "+string(value.([]byte))] = consumerpool.Claim{}
	}
}

// EachBulletin visits this member's bulletins and those of its peers.
func (p *Pool) EachBulletin(visit func(key string, value []byte)) {
	for key, value := range p.bulletins.Range {
		visit(key.(string), value.([]byte))
	}
	for _, claims := range *p.claims.Load() {
		for name := range claims {
			if bulletin, isBulletin := strings.CutPrefix(name, bulletinPrefix); isBulletin {
				key, value, _ := strings.Cut(bulletin, " ")
				visit(key, []byte(value))
			}
		}
	}
}
