package wire

// RabbitMQ 3 extends the protocol with credit for a consumer. Only the sidecar's own readers use it.
const (
	BasicCreditID   MethodID = 60<<16 | 200
	BasicCreditOKID MethodID = 60<<16 | 201
)

// BasicCredit is basic.credit. It replaces the number of messages that the broker may still send.
type BasicCredit struct {
	Tag    string
	Credit uint32
	Drain  bool
}

// ID implements Method.
func (*BasicCredit) ID() MethodID { return BasicCreditID }

func (m *BasicCredit) visit(c *codec) {
	c.shortStrings(&m.Tag)
	number(c, &m.Credit, 4)
	c.bits(&m.Drain)
}
