package traffic

import (
	"fmt"
	"slices"
	"time"
)

const (
	// patience is how long a wait goes on with no progress.
	patience     = 60 * time.Second
	pollInterval = 10 * time.Millisecond
	// faultsShown limits the examples printed for each rule.
	faultsShown = 5
	// clock is the layout of times, for looking them up in logs.
	clock = "15:04:05.000"
)

// Rule is something that a history must obey.
type Rule string

// The rules.
const (
	// NoLoss holds when every confirmed message was delivered at least once.
	NoLoss Rule = "no loss"
	// Order holds when a key's first deliveries from one publisher are in publish order.
	Order Rule = "order"
	// OneHolder holds when no key was unacked at two connected consumers at once.
	OneHolder Rule = "one holder"
	// Flagged holds when every repeat had the redelivered flag.
	Flagged Rule = "repeats are flagged"
	// Intact holds when every delivery is a message that was sent.
	Intact Rule = "intact"
)

// Fault is one breach of a rule.
type Fault struct {
	Rule   Rule
	Detail string
}

// Faults returns every breach so far. A message still on its way counts as lost.
func (h *History) Faults() []Fault {
	h.mu.Lock()
	defer h.mu.Unlock()
	faults := slices.Concat(h.faults, h.losses())
	for _, o := range h.overlaps {
		if o.bothConnected() {
			faults = append(faults, o.fault())
		}
	}
	return faults
}

func (h *History) losses() []Fault {
	var faults []Fault
	for publisher, from := range h.sources {
		for seq, f := range from.fates {
			if f.confirmed && f.deliveries == 0 {
				faults = append(faults, Fault{NoLoss, fmt.Sprintf("%s, sent at %s, was confirmed and never delivered",
					Message{f.key, publisher, seq}, f.sentAt.Format(clock))})
			}
		}
	}
	return faults
}

func (o overlap) bothConnected() bool { return !o.first.wasLostBy(o.at) && !o.second.wasLostBy(o.at) }

func (o overlap) fault() Fault {
	return Fault{OneHolder, fmt.Sprintf("at %s consumer %d got %s while consumer %d held %s",
		o.at.Format(clock), o.second.id, o.message, o.first.id, o.held)}
}

func (c *holder) wasLostBy(at time.Time) bool {
	return !c.lostAt.IsZero() && c.lostAt.Before(at.Add(noticeTime))
}

// Check fails the test for each broken rule, but for those excepted.
func (h *History) Check(t T, except ...Rule) {
	t.Helper()
	h.report(t, slices.DeleteFunc(h.Faults(), func(f Fault) bool { return slices.Contains(except, f.Rule) }))
}

func (h *History) report(t T, faults []Fault) {
	t.Helper()
	broken := map[Rule]int{}
	for _, fault := range faults {
		if broken[fault.Rule]++; broken[fault.Rule] <= faultsShown {
			t.Errorf("%s: %s", fault.Rule, fault.Detail)
		}
	}
	if len(broken) > 0 {
		t.Errorf("faults: %v; traffic: %+v", broken, h.Counts())
	}
}

// CheckNoRepeats fails the test if any message was delivered twice.
func (h *History) CheckNoRepeats(t T) {
	t.Helper()
	if counts := h.Counts(); counts.Repeats > 0 {
		t.Errorf("messages were repeated: %+v", counts)
	}
}

// Await waits for a condition, for as long as new messages keep arriving.
func (h *History) Await(t T, what string, condition func(Counts) bool) {
	t.Helper()
	progress, deadline := 0, time.Now().Add(patience)
	for counts := h.Counts(); !condition(counts); counts = h.Counts() {
		if now := counts.Delivered + counts.Acked; now > progress {
			progress, deadline = now, time.Now().Add(patience)
		}
		if time.Now().After(deadline) {
			h.Check(t)
			t.Fatalf("no progress for %s while waiting until %s: %+v", patience, what, counts)
		}
		time.Sleep(pollInterval)
	}
}

// AwaitConfirmed waits until every confirmed message has been delivered.
func (h *History) AwaitConfirmed(t T) {
	t.Helper()
	h.Await(t, "all confirmed messages are delivered", func(c Counts) bool { return c.Missing == 0 })
}

// AwaitAll waits until every message sent and not nacked has been acked.
func (h *History) AwaitAll(t T) {
	t.Helper()
	h.Await(t, "all messages are acked", func(c Counts) bool { return c.Missing == 0 && c.Acked >= c.Sent-c.Nacked })
}
