// Package secret derives values from a control log's secret.
package secret

import (
	"crypto/hmac"
	"crypto/sha256"
)

// Derive returns a value for one purpose, which reveals neither the root nor the values for other purposes.
func Derive(root []byte, purpose string) []byte {
	mac := hmac.New(sha256.New, root)
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}
