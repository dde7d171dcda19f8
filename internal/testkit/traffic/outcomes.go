package traffic

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"
)

// The rules of CheckOutcomes.
const (
	// Finished holds when a handler has acked or rejected every confirmed message.
	Finished Rule = "finished"
	// FinishOrder holds when handlers first finished a key's confirmed messages from one publisher in publish order.
	FinishOrder Rule = "handlers finish in order"
	// DeadLetters holds when every rejected message became a dead letter, and no other did.
	DeadLetters Rule = "dead letters"
	// Retried holds when every rejected message came back from its retry queue.
	Retried Rule = "retried"
)

// outcome is what async handlers, and then the broker, did with a message.
type outcome struct {
	// finishRank is the place among all, from 1, at which a handler first acked or rejected it.
	finishRank                   int
	rejected, buried, triedAgain bool
}

// finished must be called before the ack or reject is sent.
func (h *History) finished(m Message, rejected bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := h.fateOf(m)
	if f == nil {
		return
	}
	if f.finishRank == 0 {
		h.finishes++
		f.finishRank = h.finishes
	}
	f.rejected = f.rejected || rejected
}

// DeadLetter records a message that was read from the dead-letter queue, and returns it.
func (h *History) DeadLetter(body []byte) Message {
	m := parse(body)
	h.afterDeath(m, "is a dead letter", func(o *outcome) { o.buried = true })
	return m
}

func (h *History) cameBack(m Message) {
	h.afterDeath(m, "came back from a retry queue", func(o *outcome) { o.triedAgain = true })
}

// afterDeath allows repeats, since the broker may dead-letter a message twice, and flags neither.
func (h *History) afterDeath(m Message, event string, record func(*outcome)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if f := h.fateOf(m); f != nil && f.rejected {
		record(&f.outcome)
	} else {
		h.outcomeFaults = append(h.outcomeFaults, Fault{DeadLetters, fmt.Sprintf("at %s %s %s, though nobody had rejected it", time.Now().Format(clock), m, event)})
	}
}

func parse(body []byte) (m Message) {
	if json.Unmarshal(body, &m) != nil {
		return Message{Publisher: -1}
	}
	return m
}

// Unfinished lists the confirmed messages that still wait for a handler, for their dead letter or for their retry.
func (h *History) Unfinished() (faults []Fault) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for publisher, from := range h.sources {
		for seq := range from.fates {
			f := &from.fates[seq]
			add := func(rule Rule, what string) {
				faults = append(faults, Fault{rule, fmt.Sprintf("%s (%s) %s", Message{f.key, publisher, seq}, f, what)})
			}
			switch {
			case !f.confirmed:
			case f.finishRank == 0:
				add(Finished, "was never acked or rejected")
			case f.rejected && !f.buried:
				add(DeadLetters, "was rejected, and is no dead letter")
			case f.rejected && !f.triedAgain:
				add(Retried, "was rejected, and never came back")
			}
		}
	}
	return faults
}

// CheckOutcomes is for a queue whose consumers are all Async, and whose dead letters go both to DeadLetter and to a
// retry queue. Its rules hold through faults too. It returns how many messages were rejected.
func (h *History) CheckOutcomes(t T) (rejected int) {
	t.Helper()
	h.report(t, h.judgeOutcomes())
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, from := range h.sources {
		for seq := range from.fates {
			if from.fates[seq].rejected {
				rejected++
			}
		}
	}
	return rejected
}

func (h *History) judgeOutcomes() []Fault {
	faults := h.Unfinished()
	h.mu.Lock()
	defer h.mu.Unlock()
	// A message that was delivered out of its place breaks the rule Order, and is not counted again.
	misplaced, overtaken := h.overtaken(), h.overtakenBy(FinishOrder, func(f *fate) int { return f.finishRank })
	for _, f := range slices.SortedFunc(maps.Keys(overtaken), bySending) {
		if _, known := misplaced[f]; !known {
			faults = append(faults, overtaken[f])
		}
	}
	return append(faults, h.outcomeFaults...)
}

// Missing counts this publisher's confirmed messages that have not been delivered.
func (p *Publisher) Missing() (missing int) {
	p.history.mu.Lock()
	defer p.history.mu.Unlock()
	for _, f := range p.history.sources[p.id].fates {
		if f.confirmed && f.deliveries == 0 {
			missing++
		}
	}
	return missing
}
