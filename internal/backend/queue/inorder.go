package queue

import (
	"context"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// PublishInOrder is PublishAll for messages that must keep their order: it sends none on a channel other than
// the first one's. It says how many of the first ones the broker has confirmed, and how many it may have in all.
func (p *Publisher) PublishInOrder(ctx context.Context, exchange string, messages []wire.Message) (confirmed, sent int, err error) {
	var own *sender
	select {
	case own = <-p.idle:
	case <-ctx.Done():
		return 0, 0, ctx.Err()
	}
	defer func() { p.idle <- own }()

	results := make([]outcome, len(messages))
	for ; sent < len(messages); sent++ {
		results[sent] = make(outcome, 1)
		if sent == 0 {
			err = own.publish(ctx, exchange, &messages[0], results[0], 0)
		} else if err = p.awaitRoom(ctx); err == nil {
			// A channel that has ended is not replaced, since it may have lost what came before.
			err = own.current.Load().publish(exchange, &messages[sent], results[sent], 0)
		}
		if err != nil {
			break
		}
	}
	p.Flush()
	for ; confirmed < sent; confirmed++ {
		var verdict error
		select {
		case verdict = <-results[confirmed]:
		case <-ctx.Done():
			verdict = ctx.Err()
		}
		if verdict != nil {
			own.detach()
			return confirmed, sent, verdict
		}
	}
	return confirmed, sent, err
}
