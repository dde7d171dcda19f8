package simulator

import "github.com/shardproxy/shardproxy/internal/layout"

// The product breaks a promise in the cases below, so the simulator overlooks each as
// narrowly as it can. Remove a case once the product prevents it.

// allowSecondBinding covers a first layout's Prepare that stalls between its look at the log and
// its bind, for as long as others take to open the layout and swap its inlet. A message then reaches two inlets.
func (j *judge) allowSecondBinding(m *message) {
	m.duplicated = true
	for _, earlier := range j.messages[:m.number] {
		if earlier.publisher == m.publisher && earlier.order == m.order {
			earlier.unordered = true
		}
	}
}

// wouldReviveProposal covers a Propose that is sent again after the pool has abandoned and swept
// it. The log takes it as new, and a second, slow sweep can then delete shards that are in use.
func (c *controlLog) wouldReviveProposal(record layout.Record) bool {
	propose, isProposal := record.(layout.Propose)
	return isProposal && !c.fold.State.Knows(propose.Spec.Generation.ID)
}
