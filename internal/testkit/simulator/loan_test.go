package simulator

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// linkPatience is how long either end of a loan's link waits for the other.
const linkPatience = 3 * second

// registry names where a shard's borrowers register.
type registry string

func registryOf(shard *consumerpool.Shard) registry {
	return registry(shard.Set.Source.Names[shard.Index] + "/" + shard.Set.Position)
}

// loanLink is a consumerpool.Lender with all its parts: both ends of the link, and the registration.
type loanLink struct {
	id       string
	registry registry
	up, down link

	member    *member
	borrowing *consumerpool.Borrowing
	closing   bool

	holder   *member
	borrower *consumerpool.Borrower
	reader   *reader

	// broken passes nothing more. dropped says that the borrower has lost its registration.
	broken, registered, dropped bool
	// stated is what others can learn of its statements, and unheard says that the latest went missing.
	stated  *consumerpool.Statement
	unheard bool
}

// excusesRepeat reports whether the holder had no way to learn what became of a loan.
func (l *loanLink) excusesRepeat() bool {
	return l != nil && (l.dropped || l.unheard || l.reader.closing && (l.broken || l.holder.stopping))
}

func (p *pool) HasRoom(*consumerpool.ShardSet) bool { return true }
func (p *pool) Returned(m *consumerpool.Message)    { delete(p.sources, m) }

func (p *pool) Borrowed(m *consumerpool.Message) {
	p.sources[m], p.arriving = p.arriving[0], p.arriving[1:]
}

func (p *pool) Borrow(b *consumerpool.Borrowing) consumerpool.Lender {
	m := p.member
	l := &loanLink{id: m.newName("loan"), registry: registryOf(b.Shard), member: m, borrowing: b}
	m.loans = append(m.loans, l)
	at := slices.IndexFunc(m.members, func(other *member) bool { return other.name == b.Member })
	if at < 0 || m.members[at].gossip.side != m.gossip.side {
		l.cut()
		return l
	}
	l.holder = m.members[at]
	if l.holder.frozen {
		l.cut()
	}
	l.toHolder(l.admit)
	return l
}

func (l *loanLink) admit() {
	p, wanted, keySpec := l.holder.consumers, l.borrowing.Shard, ""
	for _, set := range p.Sets() {
		if set.Name == wanted.Set.Name {
			l.reader = p.readers[set.Shards[wanted.Index]]
			l.borrower, keySpec = set.Shards[wanted.Index].Admit(l.id, l.member.name, l.grant)
		}
	}
	if l.borrower == nil {
		l.cut()
		return
	}
	m := l.member
	l.toBorrower(func() {
		m.request(&m.fromBroker, func() error {
			l.registered = !l.closing && !l.dropped
			return nil
		}, func(err error) {
			if err != nil {
				l.cut()
				return
			}
			m.trace("%s registers as %s to borrow %s from %s", m.name, l.id, l.registry, l.holder.name)
			l.borrowing.Registered(l.id, keySpec, m.now())
		})
	})
}

func (l *loanLink) pass(way *link, to *member, arrive func()) {
	way.send(to.world, func() {
		if !l.broken {
			to.do(arrive)
		}
	})
}

func (l *loanLink) toHolder(arrive func())   { l.pass(&l.up, l.holder, arrive) }
func (l *loanLink) toBorrower(arrive func()) { l.pass(&l.down, l.member, arrive) }

func (l *loanLink) grant(grant consumerpool.Grant) {
	var sources []source
	for _, loan := range grant.Loans {
		s := source{l.reader.messages[loan.Offset], l.reader, loan.Offset, l}
		l.holder.trace("%s lends %s to %s", l.holder.name, s.message, l.id)
		if l.reader.lost {
			l.holder.fail(nothingStale, "%s was lent by a reader that had lost its connection", s.message)
		}
		sources = append(sources, s)
	}
	l.toBorrower(func() {
		l.member.consumers.arriving = sources
		l.borrowing.Receive(grant, l.member.now())
	})
}

func (l *loanLink) Send(report consumerpool.Report) {
	l.toHolder(func() { l.borrower.Receive(report, l.holder.now()) })
}

func (l *loanLink) Fresh() bool { return !l.dropped }

// State takes its time, and now and then fails, as during an alarm with gossip cut.
func (l *loanLink) State(statement consumerpool.Statement) {
	m := l.member
	m.trace("%s states that it holds %d loans", l.id, len(statement.Report.Kept))
	m.judge.tally["statements"]++
	m.toBroker.send(m.world, func() {
		l.unheard = m.disconnected || m.mishap(0.1)
		if !l.unheard {
			l.stated = &statement
		}
	})
}

func (l *loanLink) Close() {
	m := l.member
	l.closing = true
	l.cut()
	m.toBroker.send(m.world, func() {
		l.registered = false
		m.after(m.upTo(4*ms), func() { l.borrowing.Closed(m.now()) })
	})
}

// cut breaks the link. Each end notices in its own time.
func (l *loanLink) cut() {
	if l.broken {
		return
	}
	m := l.member
	m.trace("the link of %s is cut", l.id)
	l.broken = true
	delay := func() time.Duration { return m.upTo(pick(m.world, 10*ms, linkPatience)) }
	m.after(delay(), l.borrowing.Cut)
	if l.holder != nil {
		l.holder.after(delay(), func() {
			if l.borrower != nil {
				l.borrower.Cut()
			}
		})
	}
}

// cutLinks breaks those of the member's links that are doomed.
func (m *member) cutLinks(doomed func(*loanLink) bool) {
	for _, l := range m.loans {
		if (l.member == m || l.holder == m) && doomed(l) {
			l.cut()
		}
	}
}

func anyLink(*loanLink) bool { return true }

// loseRegistrations breaks the connection on which the member registers. The broker learns of it a little later.
func (m *member) loseRegistrations() {
	for _, l := range m.loans {
		if l.member == m && (l.registered || !l.closing) {
			l.dropped = true
			m.world.after(m.upTo(10*ms), func() { l.registered = false })
		}
	}
}

// Audit takes its looks at the broker one after the other, as the product does.
func (p *pool) Audit(s *consumerpool.Subscription, missing []string) {
	m, name := p.member, registryOf(s.Shard())
	found := consumerpool.Audit{Present: map[string]bool{}}
	looks := []func(*loanLink){
		func(l *loanLink) {
			if l.stated != nil || slices.Contains(missing, l.id) {
				found.Present[l.id] = false
			}
		},
		func(l *loanLink) {
			if l.registered {
				found.Registered++
			}
		},
		func(l *loanLink) {
			if _, checked := found.Present[l.id]; checked {
				found.Present[l.id] = l.registered
			}
		},
		func(l *loanLink) {
			if _, checked := found.Present[l.id]; checked && l.stated != nil {
				found.Statements = append(found.Statements, *l.stated)
			}
		},
	}
	var look func(error)
	look = func(err error) {
		found.Failed = err != nil
		if err != nil || len(looks) == 0 {
			s.Audited(found, m.now())
			return
		}
		next := looks[0]
		looks = looks[1:]
		m.request(&m.fromBroker, func() error {
			for _, l := range m.loans {
				if l.registry == name {
					next(l)
				}
			}
			return nil
		}, look)
	}
	look(nil)
}

// meet tells the pool of the apps what the peers offer.
func (m *member) meet(view map[string]consumerpool.Claims) {
	m.consumers.Meet(consumerpool.Peers{Names: slices.Sorted(maps.Keys(m.gossip.peers)), Claims: view}, m.now())
}
