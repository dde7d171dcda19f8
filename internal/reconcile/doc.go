// Package reconcile decides what a sidecar does next about layouts and inlets, and who
// reads what. It does no I/O and reads no clock, so the simulator runs this same code.
//
// A Planner is asked for its next step with a View of the control log. When it must know
// something of the broker, it returns an Action that looks, and is asked again with the
// Observation. Any member may take any step, more than once and beside another member.
//
// # Fencing a writer
//
// A layout change goes on without a writer whose life queue is gone, or which has been silent for
// too long. Its publishes may still be on their way, so three guards work together:
//
//   - The member that drops it first deletes the old shards' exchanges, so that the broker refuses
//     those publishes; see writers.go.
//   - A stream has no exchange to delete. Its writer asks the control log before it sends on a new
//     connection, but nothing can refuse what is already in the network.
//   - Every writer passes a confirm on only if the generation is current, or its change still
//     waits for this member; see publish.ErrLate.
//
// A writer of the first release meets only the first guard. What reaches an old shard between the
// two rounds of reading was never confirmed. It is delivered all the same, and counted as late.
//
// # Swapping an inlet
//
// A swap replaces the sharding plugin's queues with an inlet, or an internal inlet with a real
// queue. It has four records:
//
//   - After "swap", any member moves the bindings to the new inlet. Only the old ones are forwarded.
//   - "seal" follows when the old inlets look empty. Forwarding stops, so that the broker's counts
//     leave nothing out.
//   - "unseal" resumes the forwarding, if a message has turned up.
//   - After "swapped", the new inlet is forwarded and the old ones are deleted.
package reconcile
