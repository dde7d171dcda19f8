// Package amqpstream declares and reads the sidecars' own streams over AMQP
// 0-9-1, which needs no stream plugin.
//
// Each has a fanout exchange of its name, and only what came through that
// counts, because the default exchange lets any user write to any queue.
package amqpstream

import (
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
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
func (s Stream) Declare(channel *rabbit.Channel) error {
	arguments := wire.Table{}.Append("x-queue-type", wire.String("stream")).Append("x-stream-max-segment-size-bytes", wire.Long(s.SegmentBytes))
	if s.RetainedBytes > 0 {
		arguments = arguments.Append("x-max-length-bytes", wire.Long(s.RetainedBytes))
	}
	if _, err := channel.DeclareQueue(s.Name, true, arguments); err != nil {
		return err
	}
	if err := channel.DeclareExchange(rabbit.Exchange{Name: s.Name, Type: wire.Fanout, Durable: true, AutoDelete: s.AutoDelete}); err != nil {
		return err
	}
	return channel.Bind(rabbit.Binding{Exchange: s.Name, To: s.Name})
}
