package simulator

import "github.com/shardproxy/shardproxy/internal/layout"

// controlLog is the stream at the broker, folded once for all who follow it.
type controlLog struct {
	world *world
	fold  *layout.Fold
	// alive holds the writers whose life queue exists, and leaked those of whom only that queue is left.
	alive, leaked map[string]bool
}

func newControlLog(w *world) controlLog {
	return controlLog{world: w, fold: &layout.Fold{State: &layout.State{}}, alive: map[string]bool{}, leaked: map[string]bool{}}
}

func (c *controlLog) layout() *layout.Layout { return c.fold.State.Layouts[queueName] }

func (c *controlLog) apply(record layout.Record) error {
	w, before := c.world, c.layout()
	data, err := layout.Encode(record, "")
	if err != nil {
		w.fail(changesFinish, "%v", err)
	}
	_, verdict := c.fold.Apply(layout.Entry{Offset: c.fold.Next, Data: data})
	w.trace("log: %s (verdict: %v)", data, verdict)
	state, sides := c.fold.State, c.fold.State.Sides()
	w.judge.logged(before, c.layout())
	for _, m := range w.members {
		m.fromLog.send(w, func() { m.do(func() { m.adopt(state, sides) }) })
	}
	return verdict
}

// send appends a record. The verdict comes behind the state that shows it.
func (m *member) send(record layout.Record, then func(verdict error)) {
	m.request(&m.fromLog, m.asStep(func() error {
		_, isProposal := record.(layout.Propose)
		if !isProposal && m.mishap(0.1) {
			// A lost confirm has the record sent again, ahead of the member's next request. A proposal is looked for first.
			m.toBroker.stall(m.world, m.upTo(300*ms))
			m.toBroker.send(m.world, func() { _ = m.log.apply(record) })
		}
		return m.log.apply(record)
	}), then)
}

// tell appends a record in the background, trying until the log has it.
func (m *member) tell(record layout.Record) { m.tellWhile(record, func() bool { return true }) }

func (m *member) tellWhile(record layout.Record, holds func() bool) {
	if !holds() {
		return
	}
	m.send(record, func(err error) {
		if err != nil && !layout.IsVerdict(err) {
			m.after(250*ms, func() { m.tellWhile(record, holds) })
		}
	})
}

func (t *task) append(record layout.Record) error {
	return t.wait(func(then func(error)) { t.send(record, then) })
}
