package operate

import (
	"cmp"
	"context"
	"slices"

	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
)

// MaxLimit is the most messages that a look lists.
const MaxLimit = 1000

// Pick chooses messages. The zero value takes them all.
type Pick struct{ Key, MessageID string }

// Message is one that a command has found.
type Message struct {
	status.Message
	Exchange   string `json:"exchange"`
	RoutingKey string `json:"routing_key"`
	Bytes      int    `json:"bytes"`
	// BodyStart is cut after 256 bytes.
	BodyStart []byte `json:"body_start"`
}

// Look is what Peek has found.
type Look struct {
	// Messages are some of the Matching ones: the oldest of each shard, in its order.
	Messages []Message `json:"messages"`
	Matching int       `json:"matching"`
	Coverage
}

// Peek lists up to limit messages, from the first depth of each shard or as many as its reader holds.
func (q *Queue) Peek(ctx context.Context, pick Pick, limit, depth int) (Look, error) {
	q.openVisitor(false)
	if pick == (Pick{}) {
		depth = limit
	}
	found, err := q.inquire(ctx, &layout.Inquiry{Selector: q.Layout().Select(pick.Key), MessageID: pick.MessageID, Limit: limit, Depth: depth})
	if err != nil {
		return Look{}, err
	}
	messages := found.messages()
	if pick.Key == "" {
		// Each shard gets its turn.
		slices.SortStableFunc(messages, func(a, b consume.Found) int { return cmp.Compare(a.Place, b.Place) })
	}
	messages = messages[:min(len(messages), limit)]
	slices.SortStableFunc(messages, found.byShard)
	return Look{Messages: shown(messages), Matching: found.matching(), Coverage: found.Coverage}, nil
}

// messages lists those of all answers, in the order of their shards.
func (o *outcome) messages() (all []consume.Found) {
	var loans []status.Message
	for _, answer := range o.answers {
		all, loans = append(all, answer.Messages...), append(loans, answer.Loans...)
	}
	for i := range all {
		all[i].NameBorrower(loans)
	}
	slices.SortStableFunc(all, o.byShard)
	return all
}

// byShard is each key's order: its old shard, its side queues, and then what waits behind those.
func (o *outcome) byShard(a, b consume.Found) int {
	rank := func(m *consume.Found) []int {
		behind := 0
		if m.BehindSide {
			behind = 1
		}
		return []int{behind, slices.IndexFunc(o.Shards, func(r Reach) bool { return r.Generation == m.Generation }), m.Shard, m.Place}
	}
	return slices.Compare(rank(&a), rank(&b))
}

func (o *outcome) matching() (count int) {
	for _, answer := range o.answers {
		for _, shard := range answer.Shards {
			count += shard.Picked
		}
	}
	return count
}

func shown(found []consume.Found) []Message {
	messages := make([]Message, len(found))
	for i, m := range found {
		messages[i] = Message{m.Message, m.Exchange, m.RoutingKey, m.Bytes, m.Body}
	}
	return messages
}
