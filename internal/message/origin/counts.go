package origin

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// AcquiredCountHeader is where a quorum queue of RabbitMQ 4.3 counts all earlier deliveries, failed or not.
const AcquiredCountHeader = "x-acquired-count"

// FingerprintSize is in bytes. A fingerprint has two hexadecimal digits for each.
const FingerprintSize = 8

// DropCounts removes a quorum queue's counts, which include the times that a message
// was only read ahead. It reports whether there were any.
func DropCounts(properties *wire.Properties) bool {
	isCount := func(name []byte) bool {
		return string(name) == wire.DeliveryCountHeader || string(name) == AcquiredCountHeader
	}
	for name := range properties.Headers().All() {
		if isCount(name) {
			properties.SetHeaders(properties.Headers().Filter(func(name []byte) bool { return !isCount(name) }))
			return true
		}
	}
	return false
}

// Fingerprint tells a message from others when it comes through another reader. It is stored in the control log.
func Fingerprint(group string, m *wire.Message) string {
	properties := m.Parsed()
	DropCounts(properties)
	properties.SetHeaders(properties.Headers())
	digest := sha256.New()
	digest.Write(fmt.Appendf(nil, "%q %q %x", group, m.RoutingKey, properties.Append(nil)))
	digest.Write(m.Body)
	return hex.EncodeToString(digest.Sum(nil)[:FingerprintSize])
}
