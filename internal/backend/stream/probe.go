package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// probe has the leader store a number that nobody asks for, which starts a chunk.
func (l *link) probe(ctx context.Context, stream string, number uint64) error {
	const name = "shardproxy-probe"
	l.StoreOffset(name, stream, number)
	_, _, err := l.QueryOffset(ctx, name, stream)
	return err
}

// catchUp returns once the link's node can deliver all that the leader has now. A replica may lag,
// and nothing tells by how much. So the leader stores a random number, and the replica must show it.
func (l *link) catchUp(ctx context.Context, stream string) error {
	stats, err := l.Stats(ctx, stream)
	if err != nil {
		return err
	}
	number, from := rand.Uint64(), uint64(max(0, stats.Committed)) //nolint:gosec // It is no secret.
	finder := &markFinder{mark: binary.BigEndian.AppendUint64(nil, number)}
	return wait.Retry(ctx, wait.Backoff{First: commitPoll, Most: time.Second}, commitTimeout, func() (again bool, err error) {
		// Another's probe can replace ours before it is written, so each try stores it again.
		if err := l.probe(ctx, stream, number); err != nil {
			return false, err
		}
		request := streamwire.Request{Stream: stream, From: streamwire.FromOffset(from), Raw: true}
		err = l.scanWith(ctx, request, finder, func(headers []streamwire.ChunkHeader) int {
			from = headers[len(headers)-1].First
			if finder.found.Load() {
				return 0
			}
			return min(2*len(headers), readAheadChunks)
		})
		if err != nil || finder.found.Load() {
			return false, err
		}
		return true, errReplicaLags
	})
}

var errReplicaLags = errors.New("the replica that is within reach lags behind the leader")
