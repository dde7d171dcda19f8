package engine

import (
	"cmp"
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// PermitsGlobalQos reports whether the broker honours a channel's shared prefetch.
// One that denies the feature, as RabbitMQ 4.3 does, takes it for each consumer's own.
func (v *VHost) PermitsGlobalQos(ctx context.Context) (bool, error) {
	if known := v.globalQos.Load(); known != nil {
		return *known, nil
	}
	// A stream refuses a consumer under a shared prefetch, and that closes the connection.
	probe := queuebackend.NewTopology(v.engine.dialer, v.name)
	defer probe.Close()
	err := probe.Do(ctx, func(channel *amqp.Channel) error {
		const global = true
		if err := cmp.Or(channel.Qos(1, 0, false), channel.Qos(1, 0, global)); err != nil {
			return err
		}
		_, err := channel.Consume(controllog.Name, "shardproxy checks for global qos", false, false, false, false, nil)
		return err
	})
	permitted := wire.HasCode(err, wire.NotImplemented)
	if err != nil && !permitted {
		return false, err
	}
	v.globalQos.Store(&permitted)
	return permitted, nil
}
