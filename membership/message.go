package membership

import (
	"encoding/binary"

	"github.com/hashicorp/memberlist"
)

const (
	// maxDatagramBytes leaves room for the longest label and the encryption within memberlist's 1,400 bytes.
	maxDatagramBytes = 1100
	headerBytes      = 1 + 8 + 2
)

// kind is a message's first byte. Unknown kinds are ignored, so a new format takes a new kind.
type kind byte

const (
	kindState    kind = iota + 1 // number is the version of the state in body
	kindExchange                 // the same, and asks for the receiver's state
	kindWant                     // only asks
	kindQuestion                 // asks for a report
	kindReport                   // number is that of the question
	kindGoodbye                  // the sender is leaving and need not be searched for
)

type message struct {
	kind   kind
	number uint64
	from   string // an id
	body   []byte
}

func (m message) encode() []byte {
	out := append(make([]byte, 0, headerBytes+len(m.from)+len(m.body)), byte(m.kind))
	out = binary.BigEndian.AppendUint64(out, m.number)
	out = binary.BigEndian.AppendUint16(out, uint16(len(m.from)))
	return append(append(out, m.from...), m.body...)
}

// decodeMessage returns a message whose body shares the memory of data.
func decodeMessage(data []byte) (message, bool) {
	if len(data) < headerBytes {
		return message{}, false
	}
	end := headerBytes + int(binary.BigEndian.Uint16(data[headerBytes-2:]))
	if end > len(data) {
		return message{}, false
	}
	return message{
		kind: kind(data[0]), number: binary.BigEndian.Uint64(data[1:]),
		from: string(data[headerBytes:end]), body: data[end:],
	}, true
}

// send uses a datagram if the message fits in one. Its loss must be harmless or repaired.
func (p *Pool) send(to *memberlist.Node, m message) {
	m.from = p.id
	data, send := m.encode(), p.list.SendReliable
	if len(data) <= maxDatagramBytes && m.kind != kindQuestion && m.kind != kindReport {
		send = p.list.SendBestEffort
	}
	if err := send(to, data); err != nil {
		p.config.Logger.Debug("gossip was not sent", "member", nameOf(to.Name), "error", err)
	}
}
