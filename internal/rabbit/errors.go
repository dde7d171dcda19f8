package rabbit

import (
	"errors"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The refusals that a reply code alone does not tell apart. Each is also a *wire.Error.
var (
	// ErrNoQueue is for a queue that surely does not exist.
	ErrNoQueue = errors.New("no such queue")
	// ErrQueueDown is for a queue that has its messages still, though the broker answers with 404.
	ErrQueueDown       = errors.New("the queue's node is down")
	ErrNoExchange      = errors.New("no such exchange")
	ErrQueueLimit      = errors.New("max-queues")
	ErrChannelLimit    = errors.New("max-channels")
	ErrOtherArguments  = errors.New("the queue exists with other arguments")
	ErrInvalidArgument = errors.New("an argument is not valid")
	errNoExchangeType  = errors.New("no such type of exchange")
)

// ErrClosed reports work that a Close has cut short.
var ErrClosed = errors.New("the connection was closed")

// Refusal is a reply of the broker's, with what its text means.
type Refusal struct {
	reply *wire.Error
	// meaning is one of this package's errors, or nil.
	meaning error
}

func (r *Refusal) Error() string { return r.reply.Error() }

// Unwrap lets errors.Is find the meaning, and errors.As the reply.
func (r *Refusal) Unwrap() []error {
	if r.meaning == nil {
		return []error{r.reply}
	}
	return []error{r.reply, r.meaning}
}

// IsAbout reports whether err is a refusal that names a queue or an exchange.
func IsAbout(err error, name string) bool {
	reply, refused := errors.AsType[*wire.Error](err)
	return refused && strings.Contains(reply.Text, "'"+name+"' in vhost")
}

// Typed gives a broker's refusal its meaning, and leaves other errors as they are.
func Typed(err error) error {
	if _, typed := errors.AsType[*Refusal](err); typed {
		return err
	}
	reply, refused := errors.AsType[*wire.Error](err)
	if theirs, ok := errors.AsType[*amqp.Error](err); ok && theirs.Server {
		reply, refused = &wire.Error{Code: uint16(theirs.Code), Text: theirs.Reason}, true
	}
	if !refused {
		return err
	}
	return &Refusal{reply, meaningOf(reply.Text)}
}

func meaningOf(text string) error {
	has := func(words string) bool { return strings.Contains(text, words) }
	switch {
	case strings.HasPrefix(text, "NOT_FOUND - no queue "):
		return ErrNoQueue
	case strings.HasPrefix(text, "NOT_FOUND - no exchange "):
		return ErrNoExchange
	case has("is down or inaccessible"):
		return ErrQueueDown
	case has("queue limit"):
		return ErrQueueLimit
	case strings.HasPrefix(text, "NOT_ALLOWED - number of channels opened"):
		return ErrChannelLimit
	case has("inequivalent arg") && has("for queue"):
		return ErrOtherArguments
	case strings.HasPrefix(text, "PRECONDITION_FAILED - invalid arg '"):
		return ErrInvalidArgument
	case has("unknown exchange type"), has("invalid exchange type"):
		return errNoExchangeType
	}
	return nil
}

// ReachedLimit names the broker's limit that a refusal is about, or returns "".
func ReachedLimit(err error) string {
	for _, limit := range []error{ErrChannelLimit, ErrQueueLimit} {
		if errors.Is(Typed(err), limit) {
			return limit.Error()
		}
	}
	return ""
}
