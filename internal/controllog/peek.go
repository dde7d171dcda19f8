package controllog

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// silentMeansEmpty is how long Peek waits for a log's last record.
const silentMeansEmpty = 5 * time.Second

// Peek reads the state once, and neither creates nor appends anything. A vhost
// with no log has the empty state.
func Peek(ctx context.Context, connection *broker.Connection) (*layout.State, error) {
	defer context.AfterFunc(ctx, connection.Abort)()
	search, cancel := context.WithTimeout(ctx, silentMeansEmpty)
	defer cancel()
	end, err := findEnd(search, connection)
	refusal, _ := errors.AsType[*amqp.Error](err)
	if refusal != nil && refusal.Code == amqp.NotFound || errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return &layout.State{}, nil
	} else if err != nil {
		return nil, err
	}
	entries, err := openCursor(connection, int64(0))
	if err != nil {
		return nil, err
	}
	defer entries.close()
	run, err := entries.through(end)
	if err != nil {
		return nil, err
	}
	switch fold, whole := layout.Resume(run, func(string, error) {}); {
	case !whole:
		return nil, errTruncated
	case fold.Newer:
		return nil, layout.ErrNewer
	default:
		return fold.State, nil
	}
}
