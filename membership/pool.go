// Package membership finds the other sidecars, notices when they die, and carries one opaque state for each.
//
// Who is alive is settled by hashicorp/memberlist. A member sends its own state straight to every peer, and
// the versions that ride on probes and periodic syncs show up whatever was lost. All traffic is encrypted and
// labelled.
package membership

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// KeyBytes is the length of Config.Key.
	KeyBytes = 32
	// MaxNameBytes is the longest Config.Name.
	MaxNameBytes = 255
	// MaxStateBytes is the largest state.
	MaxStateBytes = 1 << 20
	// DefaultPort is used for an address that names no port.
	DefaultPort = 7946

	// leaveTimeout bounds each step of Leave: telling the peers, and waiting for callbacks to return.
	leaveTimeout = time.Second
)

// Config describes one member.
type Config struct {
	// Name identifies the member. Of two members with one name, peers see the one that started last.
	Name string
	// Bind is the host:port to listen on, by UDP and TCP. Port 0 picks a free one.
	Bind string
	// Advertise is the host or host:port by which peers reach this member. The default is the bound address.
	Advertise string
	// Key and Label must be the same throughout a pool.
	Key   []byte
	Label string
	// Seeds returns addresses at which members may be found. It is called often and must not block.
	Seeds func() []string
	// Join lists more such addresses, or DNS names, which are resolved again and again.
	Join []string
	// Resolver looks up the names in Join. It defaults to the system's.
	Resolver *net.Resolver
	// Report answers Collect, with up to MaxReportBytes. It may be called from several goroutines at once.
	Report func() []byte
	// Serve gets the connections that other members make with Dial, each on a goroutine of its own.
	// The connection is closed when it returns, or with Leave.
	Serve func(net.Conn)
	// Logger defaults to silence.
	Logger *slog.Logger

	timing timing
	wrap   func(memberlist.NodeAwareTransport) memberlist.NodeAwareTransport
}

type timing struct {
	probe  time.Duration // between probes; a silent member is dropped after about seven
	sync   time.Duration // between full exchanges with one random peer
	rejoin time.Duration // longest pause between searches for missing members
	stream time.Duration // for one TCP exchange, DNS lookup or report
}

var defaultTiming = timing{probe: 500 * time.Millisecond, sync: 5 * time.Second, rejoin: 5 * time.Second, stream: 3 * time.Second}

// Pool is this member's view of its pool. It is safe for concurrent use.
type Pool struct {
	config  Config
	id      string
	address string
	list    *memberlist.Memberlist
	direct  *tls.Config

	ctx     context.Context // ends with Leave
	stop    context.CancelFunc
	workers sync.WaitGroup
	leave   sync.Once

	changed  wait.Signal
	sendsDue wait.Signal
	searches []wait.Signal
	asked    chan question

	mu        sync.Mutex
	state     []byte
	version   uint64
	peers     map[string]*peer // by id
	lost      map[string]time.Time
	questions uint64
	awaited   map[uint64]chan []byte
}

// Start listens and begins to look for peers. It does not wait for any. A taken port gives syscall.EADDRINUSE.
func Start(config Config) (*Pool, error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	config.timing = cmp.Or(config.timing, defaultTiming)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	config.Resolver = cmp.Or(config.Resolver, net.DefaultResolver)
	p := &Pool{
		config: config, id: newID(config.Name),
		changed: wait.NewSignal(), sendsDue: wait.NewSignal(), asked: make(chan question, maxQueuedQuestions),
		peers: map[string]*peer{}, lost: map[string]time.Time{}, awaited: map[uint64]chan []byte{},
	}
	var err error
	p.direct, err = directTLS(config.Key)
	if err != nil {
		return nil, err
	}
	p.ctx, p.stop = context.WithCancel(context.Background())
	if err := p.listen(); err != nil {
		p.stop()
		return nil, fmt.Errorf("gossip on %q: %w", config.Bind, err)
	}
	p.workers.Go(p.spread)
	for range reporters {
		p.workers.Go(p.answerQuestions)
	}
	p.search(p.lostAddresses)
	p.search(func() []string { return config.Join })
	if config.Seeds != nil {
		p.search(config.Seeds)
	}
	return p, nil
}

func (c Config) check() error {
	switch {
	case c.Name == "" || len(c.Name) > MaxNameBytes:
		return fmt.Errorf("a member's name must have 1 to %d bytes, not %d", MaxNameBytes, len(c.Name))
	case len(c.Key) != KeyBytes:
		return fmt.Errorf("the gossip key must have %d bytes, not %d", KeyBytes, len(c.Key))
	case c.Label == "" || len(c.Label) > memberlist.LabelMaxSize:
		return fmt.Errorf("the gossip label must have 1 to %d bytes, not %d", memberlist.LabelMaxSize, len(c.Label))
	}
	var errs []error
	for _, address := range c.Join {
		_, _, err := splitAddress(address, DefaultPort)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (p *Pool) listen() error {
	logger := log.New(&libraryLog{logger: p.config.Logger, ctx: p.ctx}, "", 0)
	network, err := p.openTransport(logger)
	if err != nil {
		return err
	}
	p.address = network.advertised.String()
	go p.sortStreams(network)

	t, c := p.config.timing, memberlist.DefaultLANConfig()
	c.Name, c.Label, c.SecretKey = p.id, p.config.Label, bytes.Clone(p.config.Key)
	c.Transport, c.Logger = network, logger
	if p.config.wrap != nil {
		c.Transport = p.config.wrap(network)
	}
	c.Delegate, c.Events, c.Ping = hooks{p}, hooks{p}, hooks{p}
	c.ProbeInterval, c.ProbeTimeout, c.GossipInterval = t.probe, t.probe/2, t.probe/5
	c.PushPullInterval, c.GossipToTheDeadTime, c.TCPTimeout = t.sync, 2*t.sync, t.stream
	// A wrong verdict costs only balance, so the library's long waits for more evidence are cut short.
	c.SuspicionMaxTimeoutMult, c.AwarenessMaxMultiplier = 2, 3
	c.EnableCompression = false
	p.list, err = memberlist.Create(c)
	if err != nil {
		return errors.Join(err, network.Shutdown())
	}
	return nil
}

// Address is the host:port by which peers reach this member.
func (p *Pool) Address() string { return p.address }

// SetState replaces this member's state with a copy of state. It never blocks, and peers may see only the last of
// several quick changes. A state past MaxStateBytes is logged and refused, and the one before it stands.
func (p *Pool) SetState(state []byte) {
	if len(state) > MaxStateBytes {
		p.config.Logger.Error("state is too large to gossip", "bytes", len(state), "limit", MaxStateBytes)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if bytes.Equal(state, p.state) {
		return
	}
	p.state = bytes.Clone(state)
	p.version++
	for _, peer := range p.peers {
		peer.lacksOurs = true
	}
	p.sendsDue.Raise()
	p.changed.Raise()
}

// States returns the state of each living member, this one included, by name. A state is empty until the first
// one arrives. It is the same slice until it changes, and must not be written to.
func (p *Pool) States() map[string][]byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	states := map[string][]byte{p.config.Name: p.state}
	for name, peer := range p.peersByName() {
		states[name] = peer.state
	}
	return states
}

// Changed receives a value after States has changed. Changes that come before it is read count as one.
func (p *Pool) Changed() <-chan struct{} { return p.changed }

// Leave tells the peers and stops everything, within about two seconds. Later calls do nothing.
func (p *Pool) Leave() {
	p.leave.Do(func() {
		p.sayGoodbye()
		if err := p.list.Leave(leaveTimeout); err != nil {
			p.config.Logger.Debug("peers may not have heard this member leave", "error", err)
		}
		p.stop()
		_ = p.list.Shutdown() // it logs its failures and returns none
		done := make(chan struct{})
		go func() {
			p.workers.Wait()
			close(done)
		}()
		select {
		case <-done:
		case <-time.After(leaveTimeout):
		}
	})
}

// pause reports false if the pool stopped first.
func (p *Pool) pause(d time.Duration, cutShort wait.Signal) bool {
	select {
	case <-time.After(d):
	case <-cutShort:
	case <-p.ctx.Done():
	}
	return p.ctx.Err() == nil
}
