package peers

import (
	"strings"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// A notice is a small value that a member shows to the whole pool. It travels as the name
// of a claim on no shards, which every release passes over.

const (
	noticePrefix = "notice/"
	// maxNoticeBytes keeps notices from crowding out the claims. A larger one is not shown.
	maxNoticeBytes = 32 << 10
)

// SetNotice replaces this member's notice with a key, which has no space in it. Nil removes it.
func (p *Pool) SetNotice(key string, value []byte) {
	if value == nil {
		p.notices.Delete(key)
	} else if len(value) <= maxNoticeBytes {
		p.notices.Store(key, value)
	}
	p.Rebalance()
}

func (p *Pool) addNotices(claims consumerpool.Claims) {
	for key, value := range p.notices.Range {
		claims[noticePrefix+key.(string)+" "+string(value.([]byte))] = consumerpool.Claim{}
	}
}

// EachNotice visits this member's notices and those of its peers.
func (p *Pool) EachNotice(visit func(key string, value []byte)) {
	for key, value := range p.notices.Range {
		visit(key.(string), value.([]byte))
	}
	for _, claims := range *p.claims.Load() {
		for name := range claims {
			if notice, isNotice := strings.CutPrefix(name, noticePrefix); isNotice {
				key, value, _ := strings.Cut(notice, " ")
				visit(key, []byte(value))
			}
		}
	}
}
