// Package stream keeps a sharded queue in a super stream. docs/streams.md says what users see of it.
//
// # Positions
//
// A group is a plain single-active-consumer group on each partition. Its consumer NAME is the
// group's, or "shardproxy" for the default group, with "#EPOCH" added after a reset. Each partition
// stores three numbers for it, and each store takes an offset, so offsets have gaps:
//
//   - NAME is the last offset up to which all is acked, as native clients store it.
//   - NAME.shardproxy-seen-v1 is the seen mark, plus 2^62. Messages below it come as redelivered.
//   - NAME.shardproxy-node-v1 is the hash of the active reader's node, plus 2^62, plus 2^32 times
//     the Unix minute in which that node was seen down, if it was; see relief.go.
//
// A consumer with no group has a name that starts with backend.PrivatePosition, and stores its seen
// mark without the 2^62, so that retention erases it.
//
// Offsets that are acked beyond a gap go into a note of the control log. The note is a version
// octet (1) and unsigned varints: the time of the newest chunk read in Unix milliseconds, the
// position, and for each range its distance from the previous end and its length.
//
// # Producer names
//
// A writer's name is "shardproxy-" and a random suffix, by which the broker drops what is sent
// again. No two living writers share a name. A process reuses its names, since the broker forgets
// all but the latest 255 at each new segment.
//
// # The official client
//
// rabbitmq-stream-go-client only describes and deletes super streams. It hands over a dead-lettered
// message with an empty body, and refuses messages over 1 MiB, so package streamwire reads and
// publishes. It does not finish a half-made super stream, and has no setting for replicas or filter
// size, so those are declared over AMQP 0-9-1. The tests in interop_test.go fail when a new version
// removes a reason, and bench_test.go compares the speeds.
package stream
