package operate

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// Parking is what Park has done, or would do.
type Parking struct {
	// Parked counts the messages that have gone to the parking queue, or that would.
	Parked int  `json:"parked"`
	DryRun bool `json:"dry_run,omitempty"`
	// Message is set when one was asked for, and found.
	Message *Message `json:"message,omitempty"`
	Coverage
}

// ParkBacklog parks the messages of a key that the shards hold, and those that join them meanwhile.
func (q *Queue) ParkBacklog(ctx context.Context, key string, dryRun bool) (Parking, error) {
	q.openVisitor(!dryRun)
	found, err := q.inquire(ctx, &layout.Inquiry{Selector: q.Layout().Select(key), Limit: 1, Depth: math.MaxInt32, Parks: !dryRun})
	if dryRun {
		return Parking{Parked: found.matching(), DryRun: true, Coverage: found.Coverage}, err
	}
	return Parking{Parked: found.parked(), Coverage: found.Coverage}, cmp.Or(err, found.checkParked())
}

// ParkOne parks the first message that is picked. With no pick, that is the one that apps have had for longest.
func (q *Queue) ParkOne(ctx context.Context, pick Pick, depth int, dryRun bool) (Parking, error) {
	q.openVisitor(!dryRun)
	search := &layout.Inquiry{Selector: q.Layout().Select(pick.Key), MessageID: pick.MessageID, Stuck: pick == Pick{}, Limit: 1, Depth: depth}
	if search.Stuck {
		// What an app has had is at the front of its shard.
		search.Depth = 1
	}
	found, err := q.inquire(ctx, search)
	parking, messages := Parking{DryRun: dryRun, Coverage: found.Coverage}, found.messages()
	if err != nil || len(messages) == 0 {
		return parking, err
	}
	if search.Stuck {
		slices.SortStableFunc(messages, func(a, b consume.Found) int { return cmp.Compare(b.Seconds, a.Seconds) })
	}
	m := messages[0]
	parking.Message = &shown(messages)[0]
	if dryRun {
		parking.Parked = 1
		return parking, nil
	}

	done, err := q.inquire(ctx, &layout.Inquiry{Only: &layout.Identity{Shard: m.Queue, ID: m.ID, Fingerprint: m.Fingerprint}, Parks: true})
	parking.Parked = done.parked()
	if err := cmp.Or(err, done.checkParked()); err != nil || parking.Parked > 0 {
		return parking, err
	}
	if limited := done.Limited(); len(limited) > 0 {
		return parking, errors.New(limited[0].Limit)
	}
	return parking, errors.New("the message was settled, or its shard was handed over, before it could be parked")
}

func (o *outcome) parked() (count int) {
	for _, answer := range o.answers {
		count += answer.Parked
	}
	return count
}

func (o *outcome) checkParked() error {
	if slices.ContainsFunc(o.answers, func(a consume.Answer) bool { return a.Parking > 0 }) {
		return errors.New("the parking queue has not taken all messages yet; `shardproxy status` says why")
	}
	return nil
}
