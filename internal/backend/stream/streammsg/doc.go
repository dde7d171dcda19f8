// Package streammsg converts between AMQP 0-9-1 messages and the AMQP 1.0
// records that streams hold. It does no I/O. docs/streams.md has the mapping.
//
// What that mapping would lose goes into the binary annotation x-shardproxy-restore, whose
// properties replace the mapped ones, and whose headers replace those of the same names. It is
// written for:
//
//   - an unset or unusual delivery-mode, an empty headers table, cluster-id, the type amqp-1.0, an
//     upper-case UUID, and an expiration or timestamp that does not fit;
//   - byte arrays, decimals, NaN and infinities, type L, tables and arrays in headers without "x-",
//     and headers whose names the mapping itself uses.
//
// Only the order of headers is not kept. The annotation cannot set user-id.
//
// Of other writers' records, one with no routing key gets the partition's name. A value or sequence
// body stays encoded, and the message gets the type amqp-1.0.
package streammsg
