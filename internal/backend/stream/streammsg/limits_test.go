package streammsg

import (
	"errors"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func TestPropertiesPastTheLimitAreNotDecoded(t *testing.T) {
	for size, want := range map[int]error{MaxProperties - 1024: nil, MaxProperties + 1: errTooLarge} {
		p := wire.Properties{wire.Headers: wire.Table{}.Append("large", wire.String(strings.Repeat("x", size)))}
		m := message(p)
		if _, err := new(Decoder).Decode(new(Encoder).Append(nil, &m, &p)); !errors.Is(err, want) {
			t.Errorf("a header of %d bytes: got %v, want %v", size, err, want)
		}
	}
}
