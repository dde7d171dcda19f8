package traffic

import (
	"slices"
	"testing"
	"time"
)

func TestCheckerJudgesHistories(t *testing.T) {
	// Messages 0 and 1 share a key.
	m := []Message{{Key: "a", Seq: 0}, {Key: "a", Seq: 1}, {Key: "b", Seq: 2}}
	take := func(h *History, by *holder, seqs ...int) {
		for _, seq := range seqs {
			h.delivered(by, m[seq], false)
			h.settled(by, m[seq], true)
		}
	}
	takeOver := func(h *History, x, y *holder) {
		h.delivered(x, m[0], false)
		take(h, y, 1, 2)
	}
	for name, c := range map[string]struct {
		play func(h *History, x, y *holder)
		want []Rule
	}{
		"keys may overtake each other": {func(h *History, x, y *holder) { take(h, x, 2, 0); take(h, y, 1) }, nil},
		"loss":                         {func(h *History, x, _ *holder) { take(h, x, 0, 2) }, []Rule{NoLoss}},
		"swap":                         {func(h *History, x, _ *holder) { take(h, x, 1, 0, 2) }, []Rule{Order}},
		"unflagged repeat":             {func(h *History, x, _ *holder) { take(h, x, 0, 1, 2, 0) }, []Rule{Flagged}},
		"flagged repeat":               {func(h *History, x, _ *holder) { take(h, x, 0, 1, 2); h.delivered(x, m[0], true) }, nil},
		"stranger": {func(h *History, x, _ *holder) {
			take(h, x, 0, 1, 2)
			h.delivered(x, Message{Key: "c", Seq: 1}, false)
		}, []Rule{Intact}},
		"two holders":                {takeOver, []Rule{OneHolder}},
		"holder left first":          {func(h *History, x, y *holder) { h.left(x, false); takeOver(h, x, y) }, nil},
		"holder left afterwards":     {func(h *History, x, y *holder) { takeOver(h, x, y); h.left(x, false) }, []Rule{OneHolder}},
		"holder learns of its death": {func(h *History, x, y *holder) { takeOver(h, x, y); h.left(x, true) }, nil},
		"holder dies much later": {func(h *History, x, y *holder) {
			takeOver(h, x, y)
			h.left(x, true)
			x.lostAt = x.lostAt.Add(time.Minute)
		}, []Rule{OneHolder}},
	} {
		t.Run(name, func(t *testing.T) {
			var h History
			h.addPublisher()
			for _, message := range m {
				h.sent(message)
				h.answered(0, message.Seq, true)
			}
			c.play(&h, h.addConsumer(), h.addConsumer())
			if got := rulesOf(h.Faults()); !slices.Equal(got, c.want) {
				t.Errorf("broken rules %v, want %v", got, c.want)
			}
			var spy spyT
			if h.Check(&spy); spy.failed != (c.want != nil) {
				t.Errorf("Check failed: %v", spy.failed)
			}
		})
	}
}

func rulesOf(faults []Fault) []Rule {
	var rules []Rule
	for _, fault := range faults {
		rules = append(rules, fault.Rule)
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

type spyT struct {
	testing.T
	failed bool
}

func (s *spyT) Helper()               {}
func (s *spyT) Errorf(string, ...any) { s.failed = true }
