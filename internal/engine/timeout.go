package engine

import (
	"context"
	"errors"
	"regexp"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// usualConsumerTimeout is the broker's default.
const usualConsumerTimeout = 30 * time.Minute

var timeoutUsed = regexp.MustCompile(`Timeout value used: (\d+) ms`)

// ConsumerTimeout is how long an app may hold a delivery, or 0 when no limit is known.
func (q *Queue) ConsumerTimeout() time.Duration {
	version := q.vhost.topology.LastVersion()
	switch own := q.Settings().ConsumerTimeout; {
	case version.AtLeast(4, 3) && q.Layout().QueueType() != routing.Quorum:
		return 0
	case own != layout.Unlimited:
		return max(own, time.Millisecond)
	case version.AtLeast(4, 3):
		return usualConsumerTimeout
	}
	return time.Duration(q.vhost.consumerTimeout.Load())
}

// learnConsumerTimeout finds the broker's own consumer_timeout, which no API shows.
// It holds one record of the control log unacked, from before the first app consumer
// on, and reads the value from the broker's complaint. Where there is none, none comes.
func (v *VHost) learnConsumerTimeout() {
	for !v.topology.LastVersion().AtLeast(4, 3) {
		timeout, err := v.overstay()
		if err == nil {
			v.consumerTimeout.Store(int64(v.withoutPolicy(timeout)))
			return
		}
		if !wait.Sleep(v.ctx, time.Second) {
			return
		}
	}
}

func (v *VHost) overstay() (time.Duration, error) {
	connection, err := v.engine.dialer.Connect(v.ctx, v.name, "learning the consumer timeout")
	if err != nil {
		return 0, err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(v.ctx, connection.Shutdown)()
	channel, err := connection.Channel()
	if err != nil {
		return 0, err
	}
	closes := channel.NotifyClose(make(chan *amqp.Error, 1))
	if err := channel.Qos(1, 0, false); err != nil {
		return 0, err
	}
	const tag = "shardproxy overstays on purpose, to learn the consumer timeout"
	deliveries, err := channel.Consume(controllog.Name, tag, false, false, false, false, amqp.Table{"x-stream-offset": "last"})
	if err != nil {
		return 0, err
	}
	for range deliveries {
	}
	// The deliveries also end when the log is deleted, and the channel then stays open.
	_ = channel.Close()
	if reason := <-closes; reason != nil {
		if used := timeoutUsed.FindStringSubmatch(reason.Reason); used != nil {
			return time.ParseDuration(used[1] + "ms")
		}
	}
	return 0, errors.New("the consumer ended for another reason")
}

// withoutPolicy guards against having measured a policy on the control log, which need not be the queue's.
func (v *VHost) withoutPolicy(measured time.Duration) time.Duration {
	// When the policies cannot be read, there are none to go by.
	policies, _ := v.brokerPolicies(v.ctx)
	arguments, _ := management.Effective(policies, controllog.Name, string(routing.Stream), nil)
	if layout.SettingsOf(arguments).ConsumerTimeout != layout.Unlimited {
		return usualConsumerTimeout
	}
	return measured
}
