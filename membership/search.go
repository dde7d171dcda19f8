package membership

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// maxJoinsAtOnce is how many addresses one source has tried in one round. The rest get the next rounds.
	maxJoinsAtOnce = 8
	// Members that vanished are searched for this long, and this many of them.
	lostMemory = 24 * time.Hour
	maxLost    = 32
	// The first pause between rounds is this many times shorter than the longest.
	searchRamp = 16
)

// Rejoin starts a search for missing members at once, as when Seeds has news. It does not wait.
func (p *Pool) Rejoin() {
	for _, s := range p.searches {
		s.Raise()
	}
}

// search keeps trying those of a source's addresses that are not in the view. It never stops, since a member
// cannot tell that its pool is split. Each source has its own loop, so that stale or slow ones starve no other.
func (p *Pool) search(source func() []string) {
	now := wait.NewSignal()
	p.searches = append(p.searches, now)
	p.workers.Go(func() {
		var tried map[string]int
		pauses := wait.Backoff{First: p.config.timing.rejoin / searchRamp, Most: p.config.timing.rejoin}
		for round := 1; ; round++ {
			var due []string
			due, tried = nextToTry(p.missing(source()), tried, round)
			p.join(due)
			pause := pauses.Next()
			if !p.pause(pause-rand.N(pause/4), now) {
				return
			}
		}
	})
}

// missing resolves addresses and keeps those at which no member is known.
func (p *Pool) missing(addresses []string) []string {
	found := map[string]bool{}
	for _, address := range addresses {
		ctx, cancel := context.WithTimeout(p.ctx, p.config.timing.stream)
		resolved, err := resolve(ctx, p.config.Resolver, address, DefaultPort)
		cancel()
		if err != nil {
			p.config.Logger.Debug("no peers found by name", "name", address, "error", err)
		}
		for _, a := range resolved {
			found[a.String()] = true
		}
	}
	delete(found, p.address)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, peer := range p.peers {
		delete(found, peer.node.Address())
	}
	return slices.Collect(maps.Keys(found))
}

// nextToTry picks the addresses that have waited longest, and returns the round in which each was last picked.
func nextToTry(addresses []string, before map[string]int, round int) (due []string, tried map[string]int) {
	tried = make(map[string]int, len(addresses))
	for _, address := range addresses {
		tried[address] = before[address]
	}
	slices.SortStableFunc(addresses, func(a, b string) int { return cmp.Compare(tried[a], tried[b]) })
	due = addresses[:min(len(addresses), maxJoinsAtOnce)]
	for _, address := range due {
		tried[address] = round
	}
	return due, tried
}

// join waits only briefly for its attempts: an address that swallows packets must not delay a Rejoin.
func (p *Pool) join(addresses []string) {
	var attempts sync.WaitGroup
	for _, address := range addresses {
		attempts.Go(func() {
			if _, err := p.list.Join([]string{address}); err != nil {
				p.config.Logger.Debug("no member answered", "address", address, "error", err)
			}
		})
	}
	done := wait.NewSignal()
	p.workers.Go(func() {
		attempts.Wait()
		done.Raise()
	})
	p.pause(p.config.timing.probe, done)
}

// rememberLost is called with p.mu held.
func (p *Pool) rememberLost(address string, now time.Time) {
	p.lost[address] = now
	if len(p.lost) > maxLost {
		oldest := slices.MinFunc(slices.Collect(maps.Keys(p.lost)), func(a, b string) int { return p.lost[a].Compare(p.lost[b]) })
		delete(p.lost, oldest)
	}
}

func (p *Pool) lostAddresses() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.lost, func(_ string, since time.Time) bool { return time.Since(since) > lostMemory })
	return slices.Collect(maps.Keys(p.lost))
}

// sayGoodbye saves the peers a search for this member: memberlist does not tell them why it went.
func (p *Pool) sayGoodbye() {
	p.mu.Lock()
	peers := slices.Collect(maps.Values(p.peers))
	p.mu.Unlock()
	for _, peer := range peers {
		p.send(peer.node, message{kind: kindGoodbye})
	}
}
