package layout

// Duty is what a group's readers owe one shard.
type Duty struct {
	// Open says that the shard may be read.
	Open bool
	// Round, when above 0, asks the reader to find the shard's end.
	Round int
}

// Duty says how a group reads a shard of the old generation.
func (o *Old) Duty(group string, shard int) Duty {
	_, counts := o.Rounds[o.RoundsFor(group)]
	done := o.Done(group, shard)
	// A borrowed queue that is drained becomes an inlet, which others read.
	duty := Duty{Open: counts && (done < Drained || !o.Generation.Backend.Borrowed())}
	if done < o.Round() {
		duty.Round = o.Round()
	}
	return duty
}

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

// UnfinishedIn is Unfinished, unless the change is no longer from this generation.
func (o *Old) UnfinishedIn(generation, group string) []int {
	if o == nil || o.Generation.ID != generation {
		return nil
	}
	return o.Unfinished(group)
}

// Step is what a layout change needs next. Any member may take it.
type Step int

// The steps. A change comes back to StepRead after StepCut.
const (
	// StepSwitch waits for the writers, and drops those that have died.
	StepSwitch Step = iota
	// StepRead waits for the readers, and stands in for them on empty shards.
	StepRead
	// StepCut deletes the old exchanges, then appends TypeCut.
	StepCut
	// StepRetire appends TypeRetire.
	StepRetire
)

// Next says what the change needs now.
func (o *Old) Next() Step {
	switch {
	case len(o.Writers) > 0:
		return StepSwitch
	case o.Finished():
		return StepRetire
	case !o.Cut && o.Reached(Drained):
		return StepCut
	}
	return StepRead
}
