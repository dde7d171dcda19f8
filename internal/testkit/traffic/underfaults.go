package traffic

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// CheckUnderFaults is Check for a history in which links, sidecars and nodes
// failed. It asks for what is promised then, and no more:
//
//   - Only confirmed messages have a place in the order.
//   - A key is held as the broker sees it. Two consumers may hold one when the
//     broker took either's message back, which shows as its repeat.
func (h *History) CheckUnderFaults(t T, except ...Rule) {
	t.Helper()
	h.report(t, slices.DeleteFunc(h.judge(), func(f Fault) bool { return slices.Contains(except, f.Rule) }))
}

func (h *History) judge() []Fault {
	h.mu.Lock()
	defer h.mu.Unlock()
	faults := slices.DeleteFunc(slices.Concat(h.faults, h.losses()), func(f Fault) bool { return f.Rule == Order })
	misplaced := h.overtaken()
	for _, f := range slices.SortedFunc(maps.Keys(misplaced), bySending) {
		faults = append(faults, misplaced[f])
	}
	counts := func(f *fate) bool { return f.confirmed && f.deliveries == 1 }
	for _, o := range h.overlaps {
		if o.bothConnected() && counts(h.fateOf(o.message)) && counts(h.fateOf(o.held)) {
			faults = append(faults, o.fault())
		}
	}
	return faults
}

func bySending(a, b *fate) int { return a.sentAt.Compare(b.sentAt) }

// overtaken finds the confirmed messages that were first delivered after a
// later confirmed one of their key and publisher.
func (h *History) overtaken() map[*fate]Fault {
	return h.overtakenBy(Order, func(f *fate) int { return f.rank })
}

// overtakenBy compares any ranks that count from 1.
func (h *History) overtakenBy(rule Rule, rank func(*fate) int) map[*fate]Fault {
	found := map[*fate]Fault{}
	for publisher, from := range h.sources {
		earliest := map[string]int{}
		for seq := len(from.fates) - 1; seq >= 0; seq-- {
			f := &from.fates[seq]
			if !f.confirmed || rank(f) == 0 {
				continue
			}
			if later, exists := earliest[f.key]; exists && rank(&from.fates[later]) < rank(f) {
				found[f] = Fault{rule, fmt.Sprintf("%s (%s) came after message %d (%s)",
					Message{f.key, publisher, seq}, f, later, &from.fates[later])}
			} else {
				earliest[f.key] = seq
			}
		}
	}
	return found
}

// MissingBefore counts the confirmed messages that were sent before a moment
// and have not been delivered.
func (h *History) MissingBefore(moment time.Time) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Most of what is missing is recent, so counting that is far cheaper.
	missing := h.counts.Missing
	for _, from := range h.sources {
		for seq := len(from.fates) - 1; seq >= 0 && !from.fates[seq].sentAt.Before(moment); seq-- {
			if f := &from.fates[seq]; f.confirmed && f.deliveries == 0 {
				missing--
			}
		}
	}
	return missing
}
