package consumerpool

// Rules are what an operator has asked of a group's deliveries.
type Rules struct {
	// Paused stops all deliveries. The readers close, so the backlog stays on the broker.
	Paused bool
	// Pauses picks the messages that are not delivered. Their keys wait with them. It may be nil.
	Pauses func(*Message) bool
	// Parks picks the messages to bury with FateParked, each after the older ones of its key. ParksAtOnce
	// picks those that need not wait for them. Either may be nil.
	Parks, ParksAtOnce func(*Message) bool
}

// ruling is what the rules say of one message.
type ruling uint8

const (
	deliverIt ruling = iota
	pauseIt
	parkIt
	parkItAtOnce
)

// rulebook holds the rules. A message remembers its ruling for as long as the edition lasts,
// since finding its key can mean parsing its body.
type rulebook struct {
	Rules
	edition uint32
	// parkingDue says that a borrower has handed a loan back to be parked.
	parkingDue bool
}

func (r *rulebook) rulingOn(m *Message) ruling {
	switch {
	case m.Fate == FateParked:
		return parkIt
	case m.edition == r.edition:
	case r.ParksAtOnce != nil && r.ParksAtOnce(m):
		m.ruling = parkItAtOnce
	case r.Parks != nil && r.Parks(m):
		m.ruling = parkIt
	case r.Paused, r.Pauses != nil && r.Pauses(m):
		m.ruling = pauseIt
	default:
		m.ruling = deliverIt
	}
	m.edition = r.edition
	return m.ruling
}

// withholds reports whether a message, and with it its lane, must not be offered.
func (r *rulebook) withholds(m *Message) bool { return r.rulingOn(m) != deliverIt }

// IsPaused reports whether a pause keeps the message from consumers.
func (m *Message) IsPaused() bool { return m.Shard().group().dispatcher.rules.rulingOn(m) == pauseIt }

// SetRules replaces the rules. What apps hold already stays with them, unless it is to be parked.
func (g *Group) SetRules(rules Rules) {
	book := &g.dispatcher.rules
	book.Rules, book.edition = rules, book.edition+1
	for s := range g.subscriptions {
		s.placeWaiting()
		s.recall()
	}
	g.touchAll()
}

// parkPicked buries what the rules pick, each key's messages in their order.
func (g *Group) parkPicked() {
	book := &g.dispatcher.rules
	if book.Parks == nil && book.ParksAtOnce == nil && !book.parkingDue {
		return
	}
	book.parkingDue = false
	for s := range g.subscriptions {
		switch {
		case s.phase >= closing:
		case s.borrowing != nil:
			s.borrowing.giveUpPicked()
		default:
			s.parkPicked()
		}
	}
}

func (s *Subscription) parkPicked() {
	g := s.shard.group()
	// Only a borrower knows whether its app has a loan, so the loan's lane waits for its word.
	lent := map[*lane]bool{}
	var next *Message
	for m := s.oldest; m != nil; m = next {
		next = m.newer
		switch ruling := g.dispatcher.rules.rulingOn(m); {
		case m.state == burying || ruling < parkIt:
		case ruling == parkIt && (lent[m.lane] || m.isBehindOthers()):
			g.dispatcher.rules.parkingDue = true
		case m.state == waiting:
			g.dispatcher.withdraw(m)
			g.bury(m, FateParked)
		case m.lane.holder.borrower != nil:
			lent[m.lane] = true
		default:
			g.takeFromApp(m)
			g.bury(m, FateParked)
		}
	}
}

// isBehindOthers reports whether older messages of the key may be elsewhere: in a side queue, or in what a closed gate waits for.
func (m *Message) isBehindOthers() bool {
	shard := m.Shard()
	return !shard.Set.Open[shard.Index] || m.isBehindSide()
}

func (m *Message) isBehindSide() bool { return !m.ahead && m.subscription.asideOf(m.Key) != nil }

// giveUpPicked leaves it to the holder to park the loans that apps have here.
func (b *Borrowing) giveUpPicked() {
	g := b.group()
	for m := range b.messages.inState(unacked) {
		if g.dispatcher.rules.rulingOn(m) >= parkIt {
			b.takenBytes -= m.Size()
			g.takeFromApp(m)
			b.conclude(m, Parked)
		}
	}
}

// takeFromApp frees a delivered message's key. The delivery goes on using its consumer's prefetch
// until the app answers, as the app counts it too, and a hung handler must not be given more.
func (g *Group) takeFromApp(m *Message) {
	holder := m.lane.holder
	g.endTrial(m)
	g.dispatcher.release(m, false, 0)
	m.takenFrom = holder
	holder.unacked++
	g.dispatcher.review(holder)
}

// settleTaken takes an app's late answer, which changes nothing for the message.
func (g *Group) settleTaken(m *Message) {
	holder := m.takenFrom
	m.takenFrom = nil
	holder.unacked--
	g.dispatcher.review(holder)
}

// IsWithApp reports whether an app has yet to answer for a message that was taken from it.
// Its connection may then still read the message's bytes.
func (m *Message) IsWithApp() bool { return m.takenFrom != nil }
