package backend

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Delivery is one message of a shard. The receiver owns its bytes.
type Delivery struct {
	wire.Message
	// ID grows with each delivery of one Reader: a delivery tag or an offset.
	ID uint64
	// Written is when a stream stored the message, in the broker's Unix
	// milliseconds. Offsets alone repeat when a partition is made again.
	Written int64
	// Redelivered is unset only when no app can have seen the message.
	Redelivered bool
	// Undecodable says why a stream record is no message. Body is then the record.
	Undecodable error
	// Copied marks a message that an earlier reader republished to keep its place.
	Copied bool
	// Expiry and Receipt, the text of its origin.ReceiptHeader, are filled in by the receiver.
	Expiry  origin.Expiry
	Receipt string
}

// Source opens readers on the shards of one generation. It connects when a
// reader needs it, and never publishes on a reader's connection.
type Source interface {
	// Open queues up as a single active consumer of the shard. It returns at
	// once, without calling the sink.
	Open(shard int, sink Sink) Reader
	// Close drops the connections and waits for the source's goroutines.
	Close()
}

// Sink hears from one Reader. Calls come one at a time, from the source's
// goroutines, which hold no lock that a Reader method takes. They do not block.
type Sink interface {
	// Subscribed says that the reader has its place in line, active or not.
	Subscribed()
	// Deliver hands over messages in shard order, and says that the reader is
	// active. The batch may be empty, and the slice is reused. About the
	// generation's Prefetch messages are unsettled at most, unless a Demand asks for more.
	Deliver(batch []Delivery)
	// ReachedEnd answers FindEnd: all that the shard held then was delivered.
	ReachedEnd()
	// Closed is the last call. After Reader.Close, nil says that every ack
	// reached the broker. Any other end has an error; a reader never reconnects.
	Closed(err error)
}

// Leaver is a Sink with something to do between its reader's last ack and the
// next reader's first delivery.
type Leaver interface {
	// Leaving is called after Reader.Close, if the broker has every ack. It may
	// block for a moment, and the reader holds the shard meanwhile. With allNew, the
	// broker has delivered to this reader, perhaps too late for the sink, and no earlier one left anything.
	Leaving(allNew bool)
}

// Reader is one subscription to one shard. Its methods never block and never
// call the sink, so they may be called under a lock. They are safe for
// concurrent use, and do nothing once the reader has closed.
type Reader interface {
	// Ack settles deliveries for good, in any order. The slice is reused.
	Ack(ids []uint64)
	// Reject lets the broker dead-letter a delivery. A stream cannot, so there
	// it equals Ack.
	Reject(id uint64)
	// Fresh reports whether the broker must still regard this reader as alive.
	// It is cheap. Once it is false, Closed follows soon.
	Fresh() bool
	// FindEnd asks for one ReachedEnd. A standby answers once it is promoted.
	FindEnd()
	// Close flushes the acks and lets the shard go. What is unsettled goes to
	// the next reader, in order. No app saw a delivery with an ID of firstUnseen
	// or more.
	Close(firstUnseen uint64)
}

// StopTime is how long a stopped reader has to pass on what it holds.
const StopTime = 3 * time.Second

// Stopper is a Reader that can stop taking messages while it keeps the shard.
type Stopper interface {
	// Stop asks for a ReachedEnd, after which nothing more is delivered.
	Stop()
}

// Confirmer learns the outcome of publishes.
type Confirmer interface {
	// Confirmed is called once for each token, with nil when the broker has the
	// messages. After an error it may have them or not. The call must not
	// block, and the slice is reused.
	Confirmed(tokens []uint64, err error)
}

// Writer publishes to the shards of one generation, in call order on each.
// It is safe for concurrent use.
type Writer interface {
	// Write copies the message into the shard's next batch; properties is its
	// parsed form. It blocks only while the memory budget is spent. With an
	// error, the confirmer is not called.
	Write(ctx context.Context, shard int, m *wire.Message, properties *wire.Properties, to Confirmer, token uint64) error
	// Flush starts sending what was written, without blocking. Callers flush
	// when they have nothing more at hand.
	Flush()
	// Close fails what is unconfirmed and waits for the writer's goroutines.
	Close()
}

// Resender is a Writer that reconnects by itself, and then sends again what is unconfirmed.
type Resender interface {
	// AskBeforeSending has ask called on each new connection to a shard. It may block, and its
	// error fails what is unconfirmed there. It must be set before the first Write.
	AskBeforeSending(ask func(context.Context) error)
}

// Notes keeps small values that every sidecar of a vhost can read.
type Notes interface {
	// Save stores a value durably; an empty one removes the note.
	Save(ctx context.Context, key string, value []byte) error
	// Load returns the latest value that any sidecar saved, or nil.
	Load(ctx context.Context, key string) ([]byte, error)
	// Peek is Load with no round trip, and so may miss the latest value.
	Peek(key string) []byte
}
