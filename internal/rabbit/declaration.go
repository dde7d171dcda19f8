package rabbit

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strconv"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// maxGuesses is more than the flags and arguments that the broker compares.
const maxGuesses = 24

// ErrUnknowable reports a queue whose declaration the broker's refusals do not reveal.
var ErrUnknowable = errors.New("cannot tell how this queue was declared")

var (
	inequivalentName = regexp.MustCompile(`inequivalent arg '([^']+)' for queue`)
	currentValue     = regexp.MustCompile(`(?s) but current is (?:the value '(.*)' of type '(\w+)'|'(.*)'|(none))$`)
	nextQueueType    = map[string]string{"classic": "quorum", "quorum": "stream"}
)

// Declaration is how a queue was declared.
type Declaration struct {
	Durable, AutoDelete bool
	Arguments           wire.Table
}

// ProbeDeclaration learns how a queue that exists was declared, with AMQP alone. The
// broker's refusal of a declare names the first way in which the queue differs. Each
// answer goes into the next declare, until one is accepted or the queue is auto-delete.
func (t *Topology) ProbeDeclaration(ctx context.Context, name string, guess Declaration) (Declaration, error) {
	// Without a type of its own, the declare would get the vhost's default and reveal nothing.
	guess.Arguments = guess.Arguments.With("x-queue-type", wire.String(cmp.Or(guess.Arguments.Text("x-queue-type"), "classic")))
	for range maxGuesses {
		err := t.Do(ctx, func(channel *Channel) error {
			_, err := channel.DeclareQueue(name, guess.Durable, guess.Arguments)
			return err
		})
		reply, refused := errors.AsType[*wire.Error](err)
		if !refused || reply.Code != wire.PreconditionFailed {
			return guess, err
		}
		if !guess.correct(reply.Text) {
			break
		}
		if guess.AutoDelete {
			return guess, nil
		}
	}
	return guess, ErrUnknowable
}

// correct changes the declaration as a refusal asks, and reports whether it could.
func (d *Declaration) correct(refusal string) bool {
	named, current := inequivalentName.FindStringSubmatch(refusal), currentValue.FindStringSubmatch(refusal)
	if named == nil {
		return false
	}
	switch argument := named[1]; {
	case argument == "durable":
		d.Durable = !d.Durable
	case argument == "auto_delete":
		d.AutoDelete = true
	case current == nil:
		// A long name has crowded out the value, but there are only three types to try.
		next := nextQueueType[d.Arguments.Text(argument)]
		d.Arguments = d.Arguments.With(argument, wire.String(next))
		return argument == "x-queue-type" && next != ""
	case current[4] == "none":
		d.Arguments = d.Arguments.Without(argument)
	default:
		d.Arguments = d.Arguments.With(argument, argumentValue(current[1]+current[3], current[2]))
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
