package membership

import (
	"bytes"
	"context"
	"log/slog"
	"time"
)

// complaintInterval is the least time between two of memberlist's warnings. One stranger or one cut link makes it
// complain of every packet.
const complaintInterval = time.Minute

// libraryLog passes memberlist's lines to slog. The log.Logger in front of it serialises the writes.
type libraryLog struct {
	logger  *slog.Logger
	ctx     context.Context
	last    time.Time
	skipped int
}

func (l *libraryLog) Write(line []byte) (int, error) {
	level, text, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" "))
	switch {
	case string(level) == "[DEBUG]" || l.ctx.Err() != nil:
		// A line for each connection, and the noise of closing sockets.
	case string(level) == "[INFO]":
		l.logger.Debug("gossip", "detail", string(text))
	case time.Since(l.last) < complaintInterval:
		l.skipped++
	default:
		l.logger.Warn("gossip trouble", "detail", string(text), "skipped", l.skipped)
		l.last, l.skipped = time.Now(), 0
	}
	return len(line), nil
}
