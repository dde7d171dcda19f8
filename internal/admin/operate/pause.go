package operate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// Pausing is what Pause or Resume has done, or would do.
type Pausing struct {
	// Changed is unset when the queue or the key was as asked already.
	Changed bool `json:"changed"`
	DryRun  bool `json:"dry_run,omitempty"`
	// Pauses are all that the queue has afterwards.
	Pauses []Pause `json:"pauses"`
	// Members are the sidecars that have said that they follow the pause.
	Members []string `json:"members,omitempty"`
	// Doubts say who may still deliver what is paused.
	Doubts []string `json:"doubts,omitempty"`
}

// Pause is one of a queue's.
type Pause struct {
	// Key is "" for the whole queue, and Group nil for all groups.
	Key   string    `json:"key,omitempty"`
	Group *string   `json:"group,omitempty"`
	Since time.Time `json:"since"`
}

// Pause stops the deliveries of a key or, with "", of the queue. Group is nil for all groups.
func (q *Queue) Pause(ctx context.Context, key string, group *string, dryRun bool) (Pausing, error) {
	l := q.Layout()
	pause := layout.Pause{Selector: l.Select(key), Group: group, Since: time.Now().UTC().Truncate(time.Second)}
	others := q.pausesOtherThan(pause)
	done := Pausing{Changed: len(others) == len(q.Pauses()), DryRun: dryRun, Pauses: listed(q.Pauses())}
	switch {
	case l.Generation.Traits().RealQueue && !l.AwaitsTakeOver():
		return done, errors.New("the queue is unsharded, so its deliveries are the broker's alone")
	case len(others) >= layout.MaxPauses:
		return done, fmt.Errorf("a queue can have %d pauses; resume some, or pause the whole queue", layout.MaxPauses)
	case done.Changed:
		done.Pauses = listed(append(others, pause))
	}
	if l.AwaitsTakeOver() {
		done.Doubts = append(done.Doubts, "consumers that bypass the sidecars still get messages")
	}
	if done.Changed && !dryRun {
		if err := q.append(ctx, pause.Record(l.ID)); err != nil {
			return done, err
		}
	}

	// The log has one order, so a sidecar that answers has heard of the pause.
	found, err := q.inquire(ctx, &layout.Inquiry{Selector: pause.Selector})
	if !dryRun {
		done.Members = found.Members
	}
	if found.older {
		done.Doubts = append(done.Doubts, "sidecars of the first release run in this vhost, and ignore a pause: upgrade or stop them")
	}
	if at := slices.IndexFunc(found.Shards, func(r Reach) bool { return r.Limit == limitSilent }); at >= 0 {
		done.Doubts = append(done.Doubts, fmt.Sprintf("shard %d: %s", found.Shards[at].Shard, limitSilent))
	}
	return done, err
}

// Resume ends the one pause that Pause makes of the same arguments.
func (q *Queue) Resume(ctx context.Context, key string, group *string, dryRun bool) (Pausing, error) {
	pause := layout.Pause{Selector: layout.Selector{Key: key}, Group: group}
	others := q.pausesOtherThan(pause)
	done := Pausing{Changed: len(others) < len(q.Pauses()), DryRun: dryRun, Pauses: listed(others)}
	if !done.Changed || dryRun {
		return done, nil
	}
	return done, q.append(ctx, layout.Note{Key: pause.NoteKey(q.Layout().ID)})
}

func (q *Queue) pausesOtherThan(pause layout.Pause) []layout.Pause {
	return slices.DeleteFunc(slices.Clone(q.Pauses()), func(other layout.Pause) bool { return other.NoteKey("") == pause.NoteKey("") })
}

func listed(pauses []layout.Pause) []Pause {
	list := make([]Pause, len(pauses))
	for i, p := range pauses {
		list[i] = Pause{p.Key, p.Group, p.Since}
	}
	return list
}
