package consumerpool

import "time"

// A message that kills its pod leaves nobody to count the failure. So the messages that a
// dead member had are suspects, and each goes on trial: it is put on record, and then delivered
// with nothing beside it. If this member dies too, whoever finds the record blames that one.

const (
	// trialPatience is how long other deliveries wait for the apps to settle what they have,
	// and again for the suspect. An app that acks in batches settles nothing until it gets more.
	trialPatience = time.Second
	// Trials slow a queue down, so after seriesTime of them, suspects with nothing against
	// them go free until seriesGap has passed. Each crash brings a killer nearer to the front.
	seriesTime = 3 * time.Second
	seriesGap  = 30 * time.Second
)

type trialState uint8

const (
	noTrial trialState = iota
	// quieting waits for the apps to settle what they have.
	quieting
	// recording waits for Group.Accused.
	recording
	recorded
	running
)

type trial struct {
	state trialState
	// message is nil while quieting.
	message *Message
	until   time.Time
}

// holdsUp reports whether local deliveries wait for the trial.
func (t *trial) holdsUp(now time.Time) bool { return t.state == recording || now.Before(t.until) }

// Accused records that a message which Host.Accuse was given is on record, or cannot be.
func (g *Group) Accused(m *Message) {
	if g.trial.message == m && g.trial.state == recording {
		g.trial.state = recorded
	}
}

// mayDeliver reports whether a message may go to a local consumer now. It starts the trials.
func (g *Group) mayDeliver(m *Message, now time.Time) bool {
	t := &g.trial
	switch {
	case t.state == noTrial && !m.Suspect, t.state == recorded && t.message == m:
		return true
	case t.state == recording, t.state == running:
		return !t.holdsUp(now)
	case !g.mustTry(m, now):
		*t = trial{}
		return true
	case t.state != quieting:
		*t = trial{state: quieting, until: now.Add(trialPatience)}
	}
	if g.appsHoldAny() && now.Before(t.until) {
		return false
	}
	*t = trial{state: recording, message: m}
	if b := m.subscription.borrowing; b != nil {
		b.next.Accused, b.accusedAt = m.serial, b.number+1
	} else {
		g.host.Accuse(m)
	}
	return false
}

func (g *Group) mustTry(m *Message, now time.Time) bool {
	if m.Suspect && now.Sub(g.seriesAt) > seriesGap {
		g.seriesAt = now
	}
	return m.Suspect && (m.Strikes+m.Failures > 0 || now.Sub(g.seriesAt) < seriesTime)
}

func (g *Group) appsHoldAny() bool {
	for _, c := range g.consumers {
		if c.unacked > 0 {
			return true
		}
	}
	return false
}

// endTrial is for a message that is settled or gone.
func (g *Group) endTrial(m *Message) {
	if g.trial.message == m {
		g.trial = trial{}
	}
}
