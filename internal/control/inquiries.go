package control

import (
	"context"
	"encoding/json"
	"time"

	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// An errand's answer goes out after answerInterval if it has changed, and else after repeatInterval.
	answerInterval = 100 * time.Millisecond
	repeatInterval = time.Second
)

// answerInquiries starts an errand for each inquiry in the log, until the vhost closes.
func (v *VHost) answerInquiries() {
	begun := map[string]bool{}
	// The condition never holds, so it sees each state.
	_ = v.Await(v.Ctx, func(state *layout.State) bool {
		open := map[string]bool{}
		for _, asker := range state.Writers {
			inquiry := state.InquiryOf(asker)
			if inquiry == nil {
				continue
			}
			open[inquiry.Token] = true
			if q := v.Queue(inquiry.Queue); q != nil && !begun[inquiry.Token] {
				v.Tasks.Go(func() { q.runErrand(asker, inquiry) })
			}
		}
		begun = open
		return false
	})
}

// runErrand ends when the asker has withdrawn its inquiry, or takes no more answers.
func (q *Queue) runErrand(asker string, inquiry *layout.Inquiry) {
	v := q.VHost
	asked, cancel := context.WithCancel(q.Ctx)
	defer cancel()
	v.Tasks.Go(func() {
		defer cancel()
		_ = v.Await(asked, func(state *layout.State) bool {
			latest := state.InquiryOf(asker)
			return latest == nil || latest.Token != inquiry.Token
		})
	})
	var last string
	var lastAt time.Time
	send := func(ctx context.Context, answer consume.Answer) error {
		// Nothing in an answer can fail to encode.
		encoded, _ := json.Marshal(answer)
		if string(encoded) == last && time.Since(lastAt) < repeatInterval {
			return nil
		}
		last, lastAt = string(encoded), time.Now()
		ctx, cancel := context.WithTimeout(ctx, sharded.CallTimeout)
		defer cancel()
		return v.Notices.AnswerAndWait(ctx, asker, inquiry.Token, last)
	}

	// A command that was killed leaves its note behind, and nothing must be parked for that.
	if err := send(q.Ctx, consume.Answer{Member: v.ID}); err != nil {
		return
	}
	errand := q.Consumers.Begin(inquiry)
	for more := asked.Err() == nil; more; {
		began := time.Now()
		answer := errand.Answer()
		// An answer takes the readers' lock, which deliveries must have most of the time.
		pause := max(answerInterval, 10*time.Since(began))
		err := send(asked, answer)
		more = err == nil && wait.Sleep(asked, pause)
	}
	ending, stop := context.WithTimeout(q.Ctx, sharded.CallTimeout)
	defer stop()
	// The asker may be gone.
	_ = send(q.Ctx, errand.End(ending))
}
