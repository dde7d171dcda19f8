package stream

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/routing"
)

// When the node of a group's active consumer is lost, the broker promotes nobody for a minute.
// So each active reader stores a mark of its node in the partition. When that node is down, a
// standby relieves the lost reader: it reads as the active consumer of a second group, which
// is named after the mark. Whoever would change the mark must be active in that group too,
// so a relief never reads beside a reader that the broker has promoted.

const nodeSuffix = ".shardproxy-node-v1"

func nodeMark(node string) uint64 { return seenBias + uint64(routing.Hash(node)) }

// seenDown adds to a mark the minute in which its node was down. The broker waits out its own minute even if that node returns.
func seenDown(mark uint64, at time.Time) uint64 { return plainMark(mark) + uint64(at.Unix()/60)<<32 }

func plainMark(mark uint64) uint64 { return seenBias + uint64(uint32(mark)) }

// wasJustDown holds for a minute or two only, since the broker then promotes a reader, and a native one leaves the mark as it is.
func wasJustDown(mark uint64, now time.Time) bool {
	return mark >= seenDown(mark, now.Add(-time.Minute))
}

// relief is a reader's place in the second group.
type relief struct {
	mark  uint64
	link  *link
	place *streamwire.Subscription
	turns <-chan struct{}
}

// loadMark returns 0 when there is none. A consumer with no group keeps none, as retention would never erase it.
func (b *bookmark) loadMark(ctx context.Context) (uint64, error) {
	if !b.hasGroup() {
		return 0, nil
	}
	mark, _, err := b.link.QueryOffset(ctx, b.name+nodeSuffix, b.stream)
	return mark, err
}

func (b *bookmark) storeMark(mark uint64) { b.link.StoreOffset(b.name+nodeSuffix, b.stream, mark) }

func (b *bookmark) saveMark(ctx context.Context, mark uint64) error {
	b.storeMark(mark)
	return b.verify(ctx, b.name+nodeSuffix, mark)
}

// lostMark returns the mark if its reader is lost with its node, and otherwise 0.
func (r *reader) lostMark(ctx context.Context) (uint64, error) {
	mark, err := r.bookmark.loadMark(ctx)
	switch {
	case err != nil, mark == 0, mark == nodeMark(r.link.Node):
		return 0, err
	case wasJustDown(mark, time.Now()):
		return mark, nil
	}
	_, running, err := r.link.Members(ctx, r.bookmark.stream)
	if err != nil || slices.ContainsFunc(running, func(node string) bool { return nodeMark(node) == plainMark(mark) }) {
		return 0, err
	}
	return mark, nil
}

// claim makes the mark this reader's, and leaves the second group.
func (r *reader) claim(ctx context.Context) error {
	b, mark := &r.bookmark, nodeMark(r.link.Node)
	if !b.hasGroup() {
		return nil
	}
	if r.relief == nil {
		b.storeMark(mark)
		return nil
	}
	if err := b.saveMark(ctx, mark); err != nil {
		return err
	}
	return r.leaveRelief()
}

// takeTurn follows a promotion in the group, and reports whether the reader may start at once.
func (r *reader) takeTurn(ctx context.Context) (ready bool, err error) {
	mark, err := r.bookmark.loadMark(ctx)
	switch {
	case err != nil:
		return false, err
	case mark == 0:
		return true, r.claim(ctx)
	case mark == nodeMark(r.link.Node) && !r.link.standsIn():
		return true, r.leaveRelief()
	}
	r.readBeside()
	return false, r.joinRelief(ctx, mark)
}

// takeReliefTurn follows a promotion in the second group, and reports whether the reader may start.
func (r *reader) takeReliefTurn(ctx context.Context, promoted bool, waited time.Duration) (ready bool, err error) {
	r.relief.place.Begin(streamwire.Next)
	if promoted {
		return true, r.claim(ctx)
	}
	mark, err := r.lostMark(ctx)
	if err != nil || mark == 0 || plainMark(mark) != r.relief.mark {
		return false, cmp.Or(err, r.leaveRelief())
	}
	if now := time.Now(); !wasJustDown(mark, now) {
		err = r.bookmark.saveMark(ctx, seenDown(mark, now))
	}
	if err != nil || !r.outlastedLostReader(waited) {
		return false, cmp.Or(err, r.leaveRelief())
	}
	r.source.client.options.Logger.Info("reading in place of a reader whose node is down", "stream", r.bookmark.stream, "group", r.bookmark.name)
	r.readBeside()
	return true, nil
}

// outlastedLostReader goes by the two heartbeats after which a reader that has lost its node stops.
func (r *reader) outlastedLostReader(waited time.Duration) bool {
	return waited >= 2*r.source.client.heartbeat()
}

// readBeside has the messages come by a subscription of their own, and answers the group's turn if it has come.
func (r *reader) readBeside() {
	r.ahead.drop()
	r.place.Begin(streamwire.Next)
}

// offerRelief joins the second group to note that the last active reader is lost, or to read in its place.
// A sidecar of the first release would ignore a relief.
func (r *reader) offerRelief(ctx context.Context, waited time.Duration) error {
	if r.source.OlderPeers != nil && r.source.OlderPeers() {
		return nil
	}
	mark, err := r.lostMark(ctx)
	if err != nil || mark == 0 || wasJustDown(mark, time.Now()) && !r.outlastedLostReader(waited) {
		return err
	}
	return r.joinRelief(ctx, mark)
}

func (r *reader) joinRelief(ctx context.Context, mark uint64) error {
	mark = plainMark(mark)
	if r.relief != nil && r.relief.mark == mark {
		return nil
	}
	if err := r.leaveRelief(); err != nil {
		return err
	}
	// The reader's own link may have no place left.
	l, err := r.link.sibling(ctx)
	if err != nil {
		return err
	}
	turns, turn := r.newTurns()
	place, err := l.subscribe(ctx, streamwire.Request{
		Stream: r.bookmark.stream, From: streamwire.Next, Subscriber: new(headerList), Turn: turn, Ended: r.streamEnded,
		Properties: map[string]string{"single-active-consumer": "true", "name": fmt.Sprintf("%s.shardproxy-relief-%x", r.bookmark.name, mark)},
	})
	if err != nil {
		l.release()
		return err
	}
	r.relief = &relief{mark: mark, link: l, place: place, turns: turns}
	return nil
}

func (r *reader) leaveRelief() error {
	left := r.relief
	if left == nil {
		return nil
	}
	r.relief = nil
	defer left.link.release()
	return left.link.cancel(left.place)
}

// reviewRelief makes a relief an ordinary reader once the broker has promoted it.
func (r *reader) reviewRelief(ctx context.Context) error {
	switch {
	case r.relief == nil:
		return nil
	case !r.relief.link.Fresh():
		return cmp.Or(r.relief.link.Err(), streamwire.ErrSilent)
	case len(r.turns) == 0:
		return nil
	}
	r.place.Begin(streamwire.Next)
	return r.claim(ctx)
}
