package origin

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"io"
	"sync"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// RabbitMQ 4 discards a published x-death header when it dead-letters the message
// again, as a retry queue does, so a dead letter must carry its history some other
// way. Its readers must find no header of ours. So the sealed fields travel,
// deflated, in the cluster-id property, which AMQP 0-9-1 has retired and the
// broker passes on untouched.
const (
	pocketPrefix = "sp1:"
	// maxUnpacked bounds what a made-up property can inflate to.
	maxUnpacked = 16 << 10
)

// dictionary holds the usual bytes of the fields. It is part of the stored format.
var dictionary = []byte("\x13original-expirationS\x00\x00\x00delivery_limitmaxlen\x07user-idS\x00\x00\x00\x07countedt\x01" +
	"\x14x-first-death-reasonS\x00\x00\x00\x08rejected\x13x-first-death-queueS\x00\x00\x00\x16x-first-death-exchangeS\x00\x00\x00" +
	"\x05shownt\x01\x08exchangeS\x00\x00\x00\x07historyF\x00\x00\x01\x07x-deathA\x00\x00\x00" +
	"F\x00\x00\x00\x05countl\x00\x00\x00\x00\x00\x00\x00\x01\x08exchangeS\x00\x00\x00\x05queueS\x00\x00\x00" +
	"\x06reasonS\x00\x00\x00\x07expired\x0crouting-keysA\x00\x00\x00S\x00\x00\x00\x04timeT\x00\x00\x00\x00" +
	"F\x00\x00\x00\x05countl\x00\x00\x00\x00\x00\x00\x00\x01\x06reasonS\x00\x00\x00\x08rejected\x05queueS\x00\x00\x00")

var deflaters = sync.Pool{New: func() any {
	// It fails only for a level that does not exist.
	deflater, _ := flate.NewWriterDict(nil, flate.BestCompression, dictionary)
	return deflater
}}

func isPocket(clusterID []byte) bool { return bytes.HasPrefix(clusterID, []byte(pocketPrefix)) }

// moveToClusterID moves the origin header into the cluster-id property, if that is free and has room.
func moveToClusterID(properties *wire.Properties) {
	sealed, _ := properties.Headers().Get(Header)
	var deflated bytes.Buffer
	deflater := deflaters.Get().(*flate.Writer)
	defer deflaters.Put(deflater)
	deflater.Reset(&deflated)
	// Writing to a buffer cannot fail.
	_, _ = deflater.Write(sealed.Data)
	_ = deflater.Close()
	packed := base64.RawURLEncoding.AppendEncode([]byte(pocketPrefix), deflated.Bytes())
	if properties[wire.ClusterID] == nil && len(packed) <= wire.MaxShortString {
		properties[wire.ClusterID] = packed
		properties.SetHeaders(properties.Headers().Without(Header))
	}
}

// sealedIn returns the origin header's bytes from either place, or nil.
func sealedIn(properties *wire.Properties) []byte {
	if sealed, present := properties.Headers().Get(Header); present || !isPocket(properties[wire.ClusterID]) {
		return sealed.Data
	}
	deflated := base64.NewDecoder(base64.RawURLEncoding, bytes.NewReader(properties[wire.ClusterID][len(pocketPrefix):]))
	// What is damaged or cut short fails the seal.
	sealed, _ := io.ReadAll(io.LimitReader(flate.NewReaderDict(deflated, dictionary), maxUnpacked))
	return sealed
}
