package membership

import (
	"bytes"
	"context"
	"sync"

	"github.com/hashicorp/memberlist"
	"golang.org/x/sync/errgroup"
)

const (
	// MaxReportBytes is the largest report. A member with a larger one logs that and does not answer.
	MaxReportBytes = 4 << 20
	// maxCollectedBytes bounds all the reports of one Collect; those past it are left out.
	maxCollectedBytes  = 64 << 20
	collectFanOut      = 32
	reporters          = 4
	maxQueuedQuestions = 256
)

// question asks this member for its report. It has no sender when it comes from this member's own Collect.
type question struct {
	from   *memberlist.Node
	number uint64
}

// Collect returns every member's report, this one's included, by name. Members that do not answer within a few
// seconds, or before ctx ends, are left out.
func (p *Pool) Collect(ctx context.Context) map[string][]byte {
	p.mu.Lock()
	peers := p.peersByName()
	p.mu.Unlock()

	var (
		mu      sync.Mutex
		asking  errgroup.Group
		room    = maxCollectedBytes
		reports = map[string][]byte{}
	)
	asking.SetLimit(collectFanOut)
	ask := func(name string, node *memberlist.Node) {
		asking.Go(func() error {
			report, ok := p.ask(ctx, node)
			mu.Lock()
			defer mu.Unlock()
			if ok && len(report) <= room {
				reports[name] = report
				room -= len(report)
			}
			return nil
		})
	}
	ask(p.config.Name, nil)
	for name, peer := range peers {
		ask(name, peer.node)
	}
	_ = asking.Wait()
	return reports
}

func (p *Pool) ask(ctx context.Context, node *memberlist.Node) ([]byte, bool) {
	if ctx.Err() != nil || p.ctx.Err() != nil {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(ctx, p.config.timing.stream)
	defer cancel()
	answer := make(chan []byte, 1)
	p.mu.Lock()
	p.questions++
	number := p.questions
	p.awaited[number] = answer
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.awaited, number)
	}()

	if node == nil {
		p.receiveQuestion(question{number: number})
	} else {
		// A dial cannot be called off by ctx, but ends with its own timeout or the pool.
		go p.send(node, message{kind: kindQuestion, number: number})
	}
	select {
	case report := <-answer:
		return report, true
	case <-ctx.Done():
	case <-p.ctx.Done():
	}
	return nil, false
}

func (p *Pool) receiveQuestion(q question) {
	select {
	case p.asked <- q:
	default:
	}
}

// receiveReport is called with p.mu held.
func (p *Pool) receiveReport(m message) {
	if answer := p.awaited[m.number]; answer != nil && len(m.body) <= MaxReportBytes {
		delete(p.awaited, m.number)
		answer <- bytes.Clone(m.body)
	}
}

func (p *Pool) answerQuestions() {
	for {
		select {
		case q := <-p.asked:
			p.answer(q)
		case <-p.ctx.Done():
			return
		}
	}
}

func (p *Pool) answer(q question) {
	m := message{kind: kindReport, number: q.number}
	if p.config.Report != nil {
		m.body = p.config.Report()
	}
	switch {
	case len(m.body) > MaxReportBytes:
		p.config.Logger.Warn("report is too large to send", "bytes", len(m.body), "limit", MaxReportBytes)
	case q.from != nil:
		p.send(q.from, m)
	default:
		p.mu.Lock()
		defer p.mu.Unlock()
		p.receiveReport(m)
	}
}
