// Package session serves one app's connection once it is open. Frames pass between the app
// and its own connection to the broker as they are, unless they concern a sharded queue.
//
// The sidecar reads and writes shards with its own account, so it never needs an app's password.
// Before it acts for an app, it asks the broker on a spare channel of the app's connection:
//
//   - for write, a routing key, a user_id or a body size, by a publish that it rolls back;
//   - for read, by a consume with an invalid x-priority;
//   - for configure, by a declare with an invalid x-expires.
//
// A publish that the sidecar cannot vouch for goes to the broker untouched.
package session
