// Package simulator holds only tests. They run the product's own decisions, in packages
// reconcile, layout and consumerpool, against a model of the broker, on a clock and a
// network that a seed decides. See docs/testing.md.
package simulator
