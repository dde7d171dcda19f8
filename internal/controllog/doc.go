// Package controllog keeps a vhost's control log: a small stream, read and
// written over AMQP 0-9-1, whose order every sidecar agrees on.
//
// Of two rival records the earlier wins. The end of the log is found by reading its last chunk, and
// not by appending, so that consumers can start and fail over during a memory alarm.
//
// A damaged log is mended in one of these ways:
//
//   - When its exchange or binding is gone, the next append notices and declares it again.
//   - When the stream is gone, whoever finds it empty appends a Restore with its own state or the
//     backup's, the secret included. If a queue got new shards before its layout was back, it keeps them.
//   - When the shards of every layout went with it, nothing is put back.
//   - When a retention policy has removed its start, a starting sidecar continues from the backup or
//     asks the running ones for a snapshot. Failing both it restores the backup, and with no backup
//     it stays unready.
package controllog
