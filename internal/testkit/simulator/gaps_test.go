package simulator

import "github.com/shardproxy/shardproxy/internal/layout"

// The product breaks a promise in the cases below, so the simulator overlooks each as
// narrowly as it can. Remove a case once the product prevents it.

// allowSecondBinding covers a slow Prepare that binds an inlet again after a swap has
// unbound it, or after its proposal was abandoned. A message then reaches two inlets.
func (j *judge) allowSecondBinding(m *message) {
	m.duplicated = true
	j.allowOvertaking(m, func(*message) bool { return true })
}

// allowForwarderBehindLog covers a forwarder that has yet to learn of a new generation.
// What it sends to the old shards can overtake what another member has already sent.
func (j *judge) allowForwarderBehindLog(from source) {
	forwarder := from.reader.member
	if forwarder.generationID() != j.world.log.layout().Generation.ID {
		j.allowOvertaking(from.message, func(earlier *message) bool {
			return earlier.forwardedBy == nil || earlier.forwardedBy.member != forwarder
		})
	}
}

func (j *judge) allowOvertaking(by *message, applies func(*message) bool) {
	for _, m := range j.messages[:by.number] {
		if m.publisher == by.publisher && m.order == by.order && applies(m) {
			m.unordered = true
		}
	}
}

// isPastEnd covers a reader that gets the real queue before it learns that another has read
// it to its end. It delivers beside the new shards, so a key may be at two apps.
func isPastEnd(d *delivery) bool {
	q := d.reader.queue
	return q.endOf == d.reader.shards.ID && d.offset >= q.end
}

// wouldReviveProposal covers a Propose that is sent again after the pool has abandoned and swept
// it. The log takes it as new, and a second, slow sweep can then delete shards that are in use.
func (c *controlLog) wouldReviveProposal(record layout.Record) bool {
	propose, isProposal := record.(layout.Propose)
	return isProposal && !c.fold.State.Knows(propose.Spec.Generation.ID)
}
