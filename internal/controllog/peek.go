package controllog

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// Peek reads the state once, and neither creates nor appends anything. A vhost
// with no log has the empty state.
func Peek(ctx context.Context, connection *broker.Connection) (*layout.State, error) {
	defer context.AfterFunc(ctx, connection.Abort)()
	end, err := findEndOrSilence(ctx, connection, silentMeansEmpty, func() bool { return true })
	refusal, _ := errors.AsType[*amqp.Error](err)
	if refusal != nil && refusal.Code == amqp.NotFound || errors.Is(err, errEmpty) {
		return &layout.State{}, nil
	} else if err != nil {
		return nil, err
	}
	tail, err := foldTail(connection, end)
	if err != nil {
		return nil, err
	}
	defer tail.rest.close()
	if tail.fold.Newer {
		return nil, layout.ErrNewer
	}
	return tail.fold.State, nil
}
