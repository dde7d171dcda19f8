package wire

// ConnectionStart is connection.start.
type ConnectionStart struct {
	Major      uint8
	Minor      uint8
	Properties Table
	Mechanisms string
	Locales    string
}

// ID implements Method.
func (*ConnectionStart) ID() MethodID { return ConnectionStartID }

func (m *ConnectionStart) visit(c *codec) {
	number(c, &m.Major, 1)
	number(c, &m.Minor, 1)
	c.table(&m.Properties)
	c.longString(&m.Mechanisms)
	c.longString(&m.Locales)
}

// ConnectionStartOK is connection.start-ok.
type ConnectionStartOK struct {
	Properties Table
	Mechanism  string
	Response   string
	Locale     string
}

// ID implements Method.
func (*ConnectionStartOK) ID() MethodID { return ConnectionStartOKID }

func (m *ConnectionStartOK) visit(c *codec) {
	c.table(&m.Properties)
	c.shortStrings(&m.Mechanism)
	c.longString(&m.Response)
	c.shortStrings(&m.Locale)
}

// ConnectionSecureOK is connection.secure-ok.
type ConnectionSecureOK struct {
	Response string
}

// ID implements Method.
func (*ConnectionSecureOK) ID() MethodID { return ConnectionSecureOKID }

func (m *ConnectionSecureOK) visit(c *codec) {
	c.longString(&m.Response)
}

// ConnectionTune is connection.tune.
type ConnectionTune struct {
	ChannelMax uint16
	FrameMax   uint32
	Heartbeat  uint16
}

// ID implements Method.
func (*ConnectionTune) ID() MethodID { return ConnectionTuneID }

func (m *ConnectionTune) visit(c *codec) {
	number(c, &m.ChannelMax, 2)
	number(c, &m.FrameMax, 4)
	number(c, &m.Heartbeat, 2)
}

// ConnectionTuneOK is connection.tune-ok.
type ConnectionTuneOK struct {
	ChannelMax uint16
	FrameMax   uint32
	Heartbeat  uint16
}

// ID implements Method.
func (*ConnectionTuneOK) ID() MethodID { return ConnectionTuneOKID }

func (m *ConnectionTuneOK) visit(c *codec) {
	number(c, &m.ChannelMax, 2)
	number(c, &m.FrameMax, 4)
	number(c, &m.Heartbeat, 2)
}

// ConnectionOpen is connection.open.
type ConnectionOpen struct {
	VHost        string
	Capabilities string
}

// ID implements Method.
func (*ConnectionOpen) ID() MethodID { return ConnectionOpenID }

func (m *ConnectionOpen) visit(c *codec) {
	c.shortStrings(&m.VHost, &m.Capabilities)
	c.reserved(1)
}

// ConnectionClose is connection.close.
type ConnectionClose struct {
	Reason Error
}

// ID implements Method.
func (*ConnectionClose) ID() MethodID { return ConnectionCloseID }

func (m *ConnectionClose) visit(c *codec) {
	number(c, &m.Reason.Code, 2)
	c.shortStrings(&m.Reason.Text)
	number(c, &m.Reason.Cause, 4)
}

// ConnectionBlocked is connection.blocked.
type ConnectionBlocked struct {
	Reason string
}

// ID implements Method.
func (*ConnectionBlocked) ID() MethodID { return ConnectionBlockedID }

func (m *ConnectionBlocked) visit(c *codec) {
	c.shortStrings(&m.Reason)
}

// ChannelOpen is channel.open.
type ChannelOpen struct {
	OutOfBand string
}

// ID implements Method.
func (*ChannelOpen) ID() MethodID { return ChannelOpenID }

func (m *ChannelOpen) visit(c *codec) {
	c.shortStrings(&m.OutOfBand)
}

// ChannelClose is channel.close.
type ChannelClose struct {
	Reason Error
}

// ID implements Method.
func (*ChannelClose) ID() MethodID { return ChannelCloseID }

func (m *ChannelClose) visit(c *codec) {
	number(c, &m.Reason.Code, 2)
	c.shortStrings(&m.Reason.Text)
	number(c, &m.Reason.Cause, 4)
}
