package controllog

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

const (
	// tailRecords is how far back a starting sidecar looks for a snapshot.
	tailRecords = 3 * layout.SnapshotRecords
	// silentMeansEmpty outlasts the 5 s by which the broker's count of a stream can lag.
	silentMeansEmpty = 6 * time.Second
)

var errEmpty = errors.New("the control log is empty")

// findEndOrSilence is findEnd for a log that may be empty, and that we cannot
// append to. Silence may be a slow read, so the broker's count must agree.
func findEndOrSilence(ctx context.Context, connection *broker.Connection, silence time.Duration, mayBeEmpty func() bool) (int64, error) {
	search, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	go func() {
		for tick := time.Tick(silence); ; {
			select {
			case <-search.Done():
				return
			case <-tick:
			}
			if mayBeEmpty() && countsNothing(connection) {
				giveUp(errEmpty)
			}
		}
	}()
	end, err := findEnd(search, connection)
	if errors.Is(err, context.Canceled) {
		return 0, context.Cause(search)
	}
	return end, err
}

func countsNothing(connection *broker.Connection) bool {
	channel, err := connection.Channel()
	if err != nil {
		return false
	}
	defer func() { _ = channel.Close() }()
	queue, err := channel.QueueDeclarePassive(Name, true, false, false, false, nil)
	return err == nil && queue.Messages == 0
}

// tail is a log folded up to some record, and a cursor on the rest.
type tail struct {
	fold     *layout.Fold
	verdicts map[string]error
	rest     *cursor
}

// foldTail reads the whole log only when its last records hold no snapshot.
func foldTail(connection *broker.Connection, end int64) (*tail, error) {
	for _, from := range []int64{max(0, end-tailRecords), 0} {
		entries, err := openCursor(connection, from)
		if err != nil {
			return nil, err
		}
		run, err := entries.through(end)
		if err != nil {
			return nil, err
		}
		verdicts := map[string]error{}
		fold, whole := layout.Resume(run, func(nonce string, verdict error) {
			if _, repeat := verdicts[nonce]; !repeat {
				verdicts[nonce] = verdict
			}
		})
		if whole {
			return &tail{fold, verdicts, entries}, nil
		}
		entries.close()
	}
	return nil, errTruncated
}
