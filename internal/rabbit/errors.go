package rabbit

import (
	"errors"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// The refusals that a reply code alone does not tell apart. From a Topology, each is also a *wire.Error.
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
	ErrNoReplica       = errors.New("the node has no running replica of the stream")
	errNoExchangeType  = errors.New("no such type of exchange")
)

// The reply codes with which a Connection or a Channel is refused. Those refusals are no
// *wire.Error, since a session would pass one on to its app as the answer to the app's own request.
var (
	ErrAccessRefused = errors.New("access was refused")
	ErrNotFound      = errors.New("not found")
	ErrLocked        = errors.New("another connection has the queue")
	ErrPrecondition  = errors.New("a precondition failed")
	// ErrNotAllowed is for a vhost that cannot be opened, and for a limit on the account.
	ErrNotAllowed = errors.New("not allowed")

	byCode = map[int]error{
		wire.AccessRefused: ErrAccessRefused, wire.NotFound: ErrNotFound, wire.ResourceLocked: ErrLocked,
		wire.PreconditionFailed: ErrPrecondition, wire.NotAllowed: ErrNotAllowed,
	}
)

// ErrClosed reports work that a Close has cut short.
var ErrClosed = errors.New("the connection was closed")

var errNacked = errors.New("the broker did not take the record")

// refusal is an error that errors.Is also takes for each of its meanings.
type refusal struct {
	error
	meanings []error
}

func (r *refusal) Unwrap() error        { return r.error }
func (r *refusal) Is(target error) bool { return slices.Contains(r.meanings, target) }

// IsAbout reports whether err is a refusal that names a queue or an exchange.
func IsAbout(err error, name string) bool {
	reply, refused := errors.AsType[*wire.Error](err)
	return refused && strings.Contains(reply.Text, "'"+name+"' in vhost")
}

// Typed gives a broker's refusal its meaning, and leaves other errors as they are.
func Typed(err error) error {
	reply, refused := errors.AsType[*wire.Error](err)
	if _, typed := errors.AsType[*refusal](err); typed && refused {
		return err
	}
	if theirs, ok := errors.AsType[*amqp.Error](err); ok && theirs.Server {
		reply, refused = &wire.Error{Code: uint16(theirs.Code), Text: theirs.Reason}, true
	}
	if !refused {
		return err
	}
	return &refusal{reply, []error{meaningOf(reply.Text)}}
}

// explain is Typed for a Connection or a Channel.
func explain(err error) error {
	theirs, ok := errors.AsType[*amqp.Error](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, amqp.ErrVhost):
		// The library makes up this error, with the code of a wrong password.
		return &refusal{err, []error{ErrNotAllowed}}
	}
	return &refusal{err, []error{byCode[theirs.Code], meaningOf(theirs.Reason)}}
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
	case has("does not have a running replica"):
		return ErrNoReplica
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

// InternalNameIn returns the name of ours that a refusal is about, or "".
func InternalNameIn(reply *wire.Error) string {
	_, rest, found := strings.Cut(reply.Text, "'"+routing.Prefix)
	if !found {
		return ""
	}
	name, _, _ := strings.Cut(rest, "' ")
	return routing.Prefix + name
}
