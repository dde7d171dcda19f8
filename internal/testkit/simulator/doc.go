// Package simulator holds only tests. They run the real assignment, hand-over,
// dispatch and control-log code against a model of the broker, on a clock and a
// network that a seed decides. See docs/simulator.md.
package simulator
