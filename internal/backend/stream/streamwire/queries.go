package streamwire

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
)

var noStreams = fields{}.u32(0)

// Sync returns when the broker has acted on all that was sent before, and what
// it sent meanwhile has been handled.
func (c *Conn) Sync(ctx context.Context) error {
	_, err := await(ctx, c, c.start(keyMetadata, noStreams))
	return err
}

// Members returns the node that writes the stream, and all that run it, in the form of Conn.Node.
func (c *Conn) Members(ctx context.Context, stream string) (leader string, running []string, err error) {
	data, err := await(ctx, c, c.start(keyMetadata, fields{}.u32(1).text(stream)))
	if err != nil {
		return "", nil, err
	}
	reply, nodes := parser{data: data}, map[uint64]string{}
	reply.each(func() {
		reference, host, port := reply.number(2), reply.text(), reply.number(4)
		nodes[reference] = net.JoinHostPort(host, strconv.FormatUint(port, 10))
	})
	_, _ = reply.number(4), reply.text()
	code := Code(reply.number(2))
	leader = nodes[reply.number(2)]
	if code == codeOK && leader == "" {
		code = StreamUnavailable
	}
	return leader, slices.Collect(maps.Values(nodes)), cmp.Or(reply.err, code.err())
}

// Stats holds the first offsets of three chunks, which may be tracking chunks.
// Each is -1 where there is none.
type Stats struct{ First, Committed, Last int64 }

// Stats describes the stream as this connection's node has it.
func (c *Conn) Stats(ctx context.Context, stream string) (Stats, error) {
	reply, err := c.request(ctx, keyStats, fields{}.text(stream))
	if err != nil {
		return Stats{}, err
	}
	values := map[string]int64{}
	reply.each(func() {
		key := reply.text()
		values[key] = int64(reply.number(8))
	})
	return Stats{values["first_chunk_id"], values["committed_chunk_id"], values["last_chunk_id"]}, reply.err
}

// StoreOffset saves a number in the stream. The broker does not answer.
func (c *Conn) StoreOffset(name, stream string, offset uint64) {
	c.send(keyStoreOffset, fields{}.text(name).text(stream).u64(offset))
}

// QueryOffset returns the number that was last stored under the name.
func (c *Conn) QueryOffset(ctx context.Context, name, stream string) (offset uint64, found bool, err error) {
	reply, err := c.request(ctx, keyQueryOffset, fields{}.text(name).text(stream))
	if errors.Is(err, codeNoOffset) {
		return 0, false, nil
	}
	if err != nil {
		return 0, false, err
	}
	offset = reply.number(8)
	return offset, true, reply.err
}
