package engine

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	singleActiveArgument = "x-single-active-consumer"
	// maxProbes is more than the flags and arguments that the broker compares.
	maxProbes = 24
)

var (
	inequivalentName = regexp.MustCompile(`inequivalent arg '([^']+)' for queue`)
	currentValue     = regexp.MustCompile(`(?s) but current is (?:the value '(.*)' of type '(\w+)'|'(.*)'|(none))$`)
	nextQueueType    = map[any]string{"classic": "quorum", "quorum": "stream"}
)

// probeQueue learns how a queue was declared, with AMQP alone. The broker's
// refusal of a declare names the first way in which the queue differs. Each answer
// goes into the next declare, until one is accepted.
func (v *VHost) probeQueue(ctx context.Context, name string, hint *layout.Declaration) (realQueue, error) {
	existing, err := v.inspect(ctx, name)
	if errors.Is(err, backend.ErrGone) || err == nil && existing.Name != name {
		return realQueue{}, nil
	} else if err != nil {
		return realQueue{}, err
	}
	guess := layout.Declaration{Durable: true}
	if hint != nil {
		guess = *hint
	}
	// Without a type of its own, the declare would get the vhost's default and reveal nothing.
	kind := cmp.Or(guess.Arguments.Text("x-queue-type"), string(routing.Classic))
	guess.Arguments = guess.Arguments.With("x-queue-type", wire.String(kind))
	for range maxProbes {
		err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
			_, err := channel.QueueDeclare(name, guess.Durable, false, false, false, guess.Arguments.Decoded())
			return err
		})
		if err == nil {
			return realQueue{declared: &guess, arguments: guess.Arguments, unshardable: layout.WhyUnshardable(false, false, guess.Arguments)}, nil
		}
		refusal, refused := errors.AsType[*wire.Error](err)
		if !refused || refusal.Code != wire.PreconditionFailed {
			return realQueue{}, err
		}
		if strings.Contains(refusal.Text, "inequivalent arg 'auto_delete'") {
			return realQueue{unshardable: layout.IsAutoDelete}, nil
		}
		if !correct(&guess, refusal.Text) {
			break
		}
	}
	return realQueue{}, &Refusal{Summary: "cannot tell how this queue was declared: set `management`, or declare it through the sidecar"}
}

// correct changes a declaration as a refusal asks, and reports whether it could.
func correct(guess *layout.Declaration, refusal string) bool {
	named, current := inequivalentName.FindStringSubmatch(refusal), currentValue.FindStringSubmatch(refusal)
	if named == nil {
		return false
	}
	argument := named[1]
	switch {
	case argument == "durable":
		guess.Durable = !guess.Durable
	case current == nil:
		// A long name has crowded out the value, but there are only three types to try.
		next := nextQueueType[guess.Arguments.Text(argument)]
		guess.Arguments = guess.Arguments.With(argument, wire.String(next))
		return argument == "x-queue-type" && next != ""
	case current[4] == "none":
		guess.Arguments = guess.Arguments.Without(argument)
	default:
		guess.Arguments = guess.Arguments.With(argument, argumentValue(current[1]+current[3], current[2]))
	}
	return true
}

func argumentValue(text, wireType string) wire.Value {
	number, notNumber := strconv.ParseInt(text, 10, 64)
	switch {
	case wireType == "bool":
		return wire.Bool(text == "true")
	case wireType == "longstr" || notNumber != nil:
		return wire.String(text)
	}
	return wire.Long(number)
}
