package wire

// BasicQos is basic.qos.
type BasicQos struct {
	PrefetchSize  uint32
	PrefetchCount uint16
	Global        bool
}

// ID implements Method.
func (*BasicQos) ID() MethodID { return BasicQosID }

func (m *BasicQos) visit(c *codec) {
	number(c, &m.PrefetchSize, 4)
	number(c, &m.PrefetchCount, 2)
	c.bits(&m.Global)
}

// BasicConsume is basic.consume.
type BasicConsume struct {
	Queue                             string
	Tag                               string
	NoLocal, NoAck, Exclusive, NoWait bool
	Arguments                         Table
}

// ID implements Method.
func (*BasicConsume) ID() MethodID { return BasicConsumeID }

func (m *BasicConsume) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue, &m.Tag)
	c.bits(&m.NoLocal, &m.NoAck, &m.Exclusive, &m.NoWait)
	c.table(&m.Arguments)
}

// BasicConsumeOK is basic.consume-ok.
type BasicConsumeOK struct {
	Tag string
}

// ID implements Method.
func (*BasicConsumeOK) ID() MethodID { return BasicConsumeOKID }

func (m *BasicConsumeOK) visit(c *codec) {
	c.shortStrings(&m.Tag)
}

// BasicCancel is basic.cancel.
type BasicCancel struct {
	Tag    string
	NoWait bool
}

// ID implements Method.
func (*BasicCancel) ID() MethodID { return BasicCancelID }

func (m *BasicCancel) visit(c *codec) {
	c.shortStrings(&m.Tag)
	c.bits(&m.NoWait)
}

// BasicCancelOK is basic.cancel-ok.
type BasicCancelOK struct {
	Tag string
}

// ID implements Method.
func (*BasicCancelOK) ID() MethodID { return BasicCancelOKID }

func (m *BasicCancelOK) visit(c *codec) {
	c.shortStrings(&m.Tag)
}

// BasicReturn is basic.return.
type BasicReturn struct {
	Code       uint16
	Text       string
	Exchange   string
	RoutingKey string
}

// ID implements Method.
func (*BasicReturn) ID() MethodID { return BasicReturnID }

func (m *BasicReturn) visit(c *codec) {
	number(c, &m.Code, 2)
	c.shortStrings(&m.Text, &m.Exchange, &m.RoutingKey)
}

// BasicGet is basic.get.
type BasicGet struct {
	Queue string
	NoAck bool
}

// ID implements Method.
func (*BasicGet) ID() MethodID { return BasicGetID }

func (m *BasicGet) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue)
	c.bits(&m.NoAck)
}

// BasicGetOK is basic.get-ok.
type BasicGetOK struct {
	Tag         uint64
	Redelivered bool
	Exchange    string
	RoutingKey  string
	Messages    uint32
}

// ID implements Method.
func (*BasicGetOK) ID() MethodID { return BasicGetOKID }

func (m *BasicGetOK) visit(c *codec) {
	number(c, &m.Tag, 8)
	c.bits(&m.Redelivered)
	c.shortStrings(&m.Exchange, &m.RoutingKey)
	number(c, &m.Messages, 4)
}

// BasicGetEmpty is basic.get-empty.
type BasicGetEmpty struct {
	ClusterID string
}

// ID implements Method.
func (*BasicGetEmpty) ID() MethodID { return BasicGetEmptyID }

func (m *BasicGetEmpty) visit(c *codec) {
	c.shortStrings(&m.ClusterID)
}

// BasicRecover is basic.recover.
type BasicRecover struct {
	Requeue bool
}

// ID implements Method.
func (*BasicRecover) ID() MethodID { return BasicRecoverID }

func (m *BasicRecover) visit(c *codec) {
	c.bits(&m.Requeue)
}

// ConfirmSelect is confirm.select.
type ConfirmSelect struct {
	NoWait bool
}

// ID implements Method.
func (*ConfirmSelect) ID() MethodID { return ConfirmSelectID }

func (m *ConfirmSelect) visit(c *codec) {
	c.bits(&m.NoWait)
}
