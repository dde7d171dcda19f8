package traffic

import (
	"slices"
	"testing"
	"time"
)

func TestCheckerUnderFaults(t *testing.T) {
	// Message 3 is never confirmed.
	m := []Message{{Key: "a", Seq: 0}, {Key: "a", Seq: 1}, {Key: "a", Seq: 2}, {Key: "a", Seq: 3}}
	take := func(h *History, by *holder, seqs ...int) {
		for _, seq := range seqs {
			h.delivered(by, m[seq], h.fateOf(m[seq]).deliveries > 0)
			h.settled(by, m[seq], true)
		}
	}
	hold := func(h *History, by *holder, seq int) { h.delivered(by, m[seq], false) }
	for name, c := range map[string]struct {
		play func(h *History, x, y *holder)
		want []Rule
	}{
		"unconfirmed may vanish":        {func(h *History, x, _ *holder) { take(h, x, 0, 1, 2) }, nil},
		"unconfirmed has no place":      {func(h *History, x, _ *holder) { take(h, x, 3, 0, 1, 2) }, nil},
		"repeats have no place":         {func(h *History, x, _ *holder) { take(h, x, 0, 1, 2, 0) }, nil},
		"swap":                          {func(h *History, x, _ *holder) { take(h, x, 1, 0, 2) }, []Rule{Order}},
		"overtaken by one":              {func(h *History, x, _ *holder) { take(h, x, 2, 0, 1) }, []Rule{Order}},
		"loss":                          {func(h *History, x, _ *holder) { take(h, x, 0, 2) }, []Rule{NoLoss}},
		"a missing flag":                {func(h *History, x, _ *holder) { take(h, x, 0, 1, 2); hold(h, x, 0) }, []Rule{Flagged}},
		"two holders":                   {func(h *History, x, y *holder) { hold(h, x, 0); take(h, y, 1, 2) }, []Rule{OneHolder}},
		"unconfirmed may be held apart": {func(h *History, x, y *holder) { hold(h, x, 3); take(h, y, 0, 1, 2) }, nil},
		"the broker took the key back":  {func(h *History, x, y *holder) { hold(h, x, 0); take(h, y, 0, 1, 2) }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			var h History
			h.addPublisher()
			for _, message := range m {
				h.sent(message)
				h.fateOf(message).sentAt = time.Unix(int64(message.Seq), 0)
				h.answered(0, message.Seq, message.Seq < 3)
			}
			c.play(&h, h.addConsumer(), h.addConsumer())
			faults := h.judge()
			if got := rulesOf(faults); !slices.Equal(got, c.want) {
				t.Errorf("broken rules %v, want %v", got, c.want)
			}
			var spy spyT
			if h.CheckUnderFaults(&spy); spy.failed != (c.want != nil) {
				t.Errorf("the check failed: %v", spy.failed)
			}
		})
	}
}

func TestMissingBeforeLeavesOutWhatIsNewer(t *testing.T) {
	var h History
	h.addPublisher()
	for seq := range 4 {
		h.sent(Message{Seq: seq})
		h.fateOf(Message{Seq: seq}).sentAt = time.Unix(int64(seq), 0)
		h.answered(0, seq, true)
	}
	h.delivered(h.addConsumer(), Message{Seq: 0}, false)
	for moment, want := range []int{0, 0, 1, 2, 3} {
		if got := h.MissingBefore(time.Unix(int64(moment), 0)); got != want {
			t.Errorf("%d are missing before second %d, want %d", got, moment, want)
		}
	}
}
