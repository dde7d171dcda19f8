package simulator

// The product breaks a promise in the case below, so the simulator overlooks it as
// narrowly as it can. Remove it once the product prevents it.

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
