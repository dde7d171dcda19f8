// Package routing decides where messages go: policies, keys, hashing and
// layouts. It does no I/O and reads no clock.
//
// # Stored keys
//
// A key source is stored as text, and every sidecar must find the same key with it: on publishing,
// and again on reading. So what a stored text finds in a message never changes, not even from
// nothing to something. A new meaning for an existing text needs a new version; key_stored.go has
// the two that exist, and testdata/keys-v*.json pin them.
//
// A new kind of source needs a fieldKind with its case in keyField.read, and its spelling in
// parsePlace and fieldStart. Exclude it in hasV1Places, and add it to KeySourceForms,
// testdata/keys-v2.json and docs/keys.md. A release that lacks the kind refuses the record, so
// sharded.VHost.FitKey must keep it out of the log while such a sidecar runs.
package routing
