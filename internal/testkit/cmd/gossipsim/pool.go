package main

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
)

const (
	set       = "orders/1"
	round     = 25 * time.Millisecond
	maxRounds = 400
	// messageOverhead is IP and UDP headers, label, encryption, checksum and the sender's id.
	messageOverhead = 150
	newsFanOut      = 3
	newsRounds      = 4
)

// pool is the members' claims and the broker's choice of reader for each shard.
type pool struct {
	names   []string
	view    map[string]consumerpool.Claims
	readers [shards]string
}

type outcome struct{ rounds, moved, minimum, bytes int }

func newPool(size int) *pool {
	p := &pool{view: map[string]consumerpool.Claims{}}
	for i := range size {
		p.add(fmt.Sprint("member-", i))
	}
	for shard, assignment := range p.assignments(p.names[0], p.view) {
		p.readers[shard] = assignment.Owner
		claim := p.view[assignment.Owner][set]
		claim.Owned, claim.Active = append(claim.Owned, shard), append(claim.Active, shard)
		p.view[assignment.Owner][set] = claim
	}
	return p
}

func (p *pool) add(name string) {
	p.names = append(p.names, name)
	p.view[name] = consumerpool.Claims{set: {Shards: shards, Consumers: 1}}
}

func (*pool) assignments(name string, view map[string]consumerpool.Claims) []consumerpool.Assignment {
	return consumerpool.Assign(name, view)[set]
}

func (p *pool) join(name string) (outcome, error) {
	o := outcome{minimum: shards / (len(p.names) + 1)}
	p.add(name)
	// The newcomer and each peer swap states.
	for _, peer := range p.names[:len(p.names)-1] {
		o.bytes += p.messageBytes(peer) + p.messageBytes(name)
	}
	for informed := 1; informed < len(p.names)-1; informed *= 1 + newsFanOut {
		o.rounds += newsRounds
	}
	return p.settle(o)
}

// leave removes the member that joined last.
func (p *pool) leave(name string) (outcome, error) {
	claim := p.view[name][set]
	claim.Consumers = 0
	p.view[name][set] = claim
	o, err := p.settle(outcome{minimum: len(claim.Owned), bytes: p.messageBytes(name) * (len(p.names) - 1)})
	delete(p.view, name)
	p.names = p.names[:len(p.names)-1]
	return o, err
}

func (p *pool) messageBytes(name string) int {
	return len(consumerpool.EncodeClaims(p.view[name])) + messageOverhead
}

func (p *pool) settle(o outcome) (outcome, error) {
	for ; o.rounds < maxRounds; o.rounds++ {
		moved, sent := p.step()
		if sent == 0 {
			o.rounds++
			return o, nil
		}
		o.moved, o.bytes = o.moved+moved, o.bytes+sent
	}
	return o, errors.New("the pool did not settle")
}

// step runs one round. Members with one view agree on the owners, so one call of Assign serves for all.
func (p *pool) step() (moved, sent int) {
	assignments := p.assignments(p.names[0], p.view)
	for shard, assignment := range assignments {
		if assignment.OwnerReady && p.readers[shard] != assignment.Owner {
			p.readers[shard] = assignment.Owner
			moved++
		}
	}
	for _, name := range p.names {
		old := p.view[name][set]
		claim := consumerpool.Claim{Shards: shards, Consumers: old.Consumers}
		for shard, assignment := range assignments {
			reads := p.readers[shard] == name
			if reads {
				claim.Active = append(claim.Active, shard)
			}
			if assignment.Owner == name || reads && slices.Contains(old.Owned, shard) {
				claim.Owned = append(claim.Owned, shard)
			}
		}
		if claims := (consumerpool.Claims{set: claim}); !bytes.Equal(consumerpool.EncodeClaims(claims), consumerpool.EncodeClaims(p.view[name])) {
			p.view[name] = claims
			sent += p.messageBytes(name) * (len(p.names) - 1)
		}
	}
	return moved, sent
}

// subscriptions counts the owners and standbys of all shards, as each member sees its own part.
func (p *pool) subscriptions() (n int) {
	for _, name := range p.names {
		for _, assignment := range p.assignments(name, p.view) {
			if assignment.Standby || assignment.Owner == name {
				n++
			}
		}
	}
	return n
}
