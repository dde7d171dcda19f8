package loans

import (
	"bytes"
	"encoding/gob"
	"io"
	"net"
	"reflect"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// recording is a peer that says what it was given, and then hangs up.
type recording struct {
	net.Conn
	said io.Reader
}

func (r recording) Read(into []byte) (int, error) { return r.said.Read(into) }
func (recording) Write(data []byte) (int, error)  { return len(data), nil }
func (recording) SetReadDeadline(time.Time) error { return nil }
func (recording) Close() error                    { return nil }

func encoded(t testing.TB, values ...any) []byte {
	var said bytes.Buffer
	encoder := gob.NewEncoder(&said)
	for _, value := range values {
		if err := encoder.Encode(value); err != nil {
			t.Fatal(err)
		}
	}
	return said.Bytes()
}

func FuzzPeerThatIsNoMember(f *testing.F) {
	request := Request{Queue: "orders", ID: "member"}
	request.Sign([]byte("another vhost's"))
	f.Add(encoded(f, request, frame[consumerpool.Report]{}, frame[consumerpool.Report]{[]consumerpool.Report{{Number: 1, Kept: []uint64{2}}}}))
	f.Add(encoded(f, welcome{"header:key"}, frame[consumerpool.Grant]{[]consumerpool.Grant{{Loans: []consumerpool.Loan{{Serial: 1}}}}}))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Add([]byte("\xf8\x00\x00\x00\x01\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, said []byte) {
		if link, request, err := Listen(t.Context(), recording{said: bytes.NewReader(said)}, time.Second); err == nil {
			if request.SignedWith([]byte("ours")) {
				t.Errorf("%+v passes for signed", request)
			}
			link.Run(func([]consumerpool.Report) {})
		}
		if link, _, err := Ask(t.Context(), recording{said: bytes.NewReader(said)}, time.Second, Request{}); err == nil {
			link.Run(func([]consumerpool.Grant) {})
		}
	})
}

// A link that breaks anywhere gives each grant whole or not at all, and nothing of one grant shows in the next.
func FuzzLinkThatIsCut(f *testing.F) {
	f.Add("key", []byte("body"), true, uint16(0))
	f.Add("", bytes.Repeat([]byte{0xff}, 300), false, uint16(20))
	f.Fuzz(func(t *testing.T, routingKey string, body []byte, flagged bool, missing uint16) {
		loan := consumerpool.Loan{
			Message: wire.Message{RoutingKey: routingKey, Properties: wire.NoProperties, Body: append(body, '.')}, Serial: 1, Redelivered: flagged,
		}
		sent := []consumerpool.Grant{{Loans: []consumerpool.Loan{loan}, Recall: flagged}, {Loans: []consumerpool.Loan{{Serial: 2}}}}
		said := encoded(t, welcome{"header:key"}, frame[consumerpool.Grant]{sent[:1]}, frame[consumerpool.Grant]{sent[1:]})
		got := []consumerpool.Grant{}
		link, _, err := Ask(t.Context(), recording{said: bytes.NewReader(said[:max(0, len(said)-int(missing))])}, time.Second, Request{})
		if err == nil {
			link.Run(func(grants []consumerpool.Grant) { got = append(got, grants...) })
		}
		if (len(got) == len(sent)) != (missing == 0) || !reflect.DeepEqual(got, sent[:len(got)]) {
			t.Errorf("with %d bytes missing, %+v arrives as %+v", missing, sent, got)
		}
	})
}
