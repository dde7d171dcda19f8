package layout

// Unfinished lists the shards on which a group has yet to complete this round.
func (o *Old) Unfinished(group string) []int {
	var unfinished []int
	for shard := range o.Generation.Shards {
		if o.Done(group, shard) < max(o.Round(), Drained) {
			unfinished = append(unfinished, shard)
		}
	}
	return unfinished
}

// IsLeaving reports whether a change away from this generation is in this round.
func (l *Layout) IsLeaving(generation string, round int) bool {
	return l.Old != nil && l.Old.Generation.ID == generation && l.Old.Round() == round
}
