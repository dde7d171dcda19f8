// Package amqpstream declares and reads the sidecars' own streams over AMQP
// 0-9-1, which needs no stream plugin.
//
// Each has a fanout exchange of its name, and only what came through that
// counts, because the default exchange lets any user write to any queue.
package amqpstream

import (
	"errors"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Stream describes a stream and its exchange.
type Stream struct {
	Name         string
	SegmentBytes int64
	// RetainedBytes is 0 to keep everything.
	RetainedBytes int64
	// AutoDelete makes the exchange go when the stream does.
	AutoDelete bool
}

// Declare makes whatever is missing of the stream, its exchange and the binding.
func (s Stream) Declare(channel *amqp.Channel) error {
	arguments := amqp.Table{"x-queue-type": "stream", "x-stream-max-segment-size-bytes": s.SegmentBytes}
	if s.RetainedBytes > 0 {
		arguments["x-max-length-bytes"] = s.RetainedBytes
	}
	if _, err := channel.QueueDeclare(s.Name, true, false, false, false, arguments); err != nil {
		return err
	}
	if err := channel.ExchangeDeclare(s.Name, amqp.ExchangeFanout, true, s.AutoDelete, false, false, nil); err != nil {
		return err
	}
	return channel.QueueBind(s.Name, "", s.Name, false, nil)
}

// IsMissing reports whether the broker said that a stream does not exist. One
// whose node is down gets a 404 too, but still has its messages.
func IsMissing(err error) bool {
	refusal, _ := errors.AsType[*amqp.Error](err)
	return refusal != nil && refusal.Code == amqp.NotFound && strings.Contains(refusal.Reason, "NOT_FOUND - no queue ")
}
