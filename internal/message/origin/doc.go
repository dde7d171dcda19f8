// Package origin carries, across a sidecar's own republishing, what the broker
// would otherwise drop or refuse: the exchange, user_id, the redelivered flag
// and the dead-letter history.
//
// They travel in one reserved header with a seal, because any user can put any
// header on a message that reaches an inlet or a shard without a sidecar.
//
// That header is a version byte, an HMAC-SHA256 cut to 16 bytes, and a field table. The seal covers
// the table, the body and the identifying properties, but no other header. On a dead letter the same
// bytes are in the cluster-id property: "sp1:", and then base64url of their deflated form.
//
// ExpiryHeader is a table with the time in Unix milliseconds, and the app's own expiration.
package origin
