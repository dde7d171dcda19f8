package wire

// ExchangeDeclare is exchange.declare.
type ExchangeDeclare struct {
	Exchange                                       string
	Type                                           string
	Passive, Durable, AutoDelete, Internal, NoWait bool
	Arguments                                      Table
}

// ID implements Method.
func (*ExchangeDeclare) ID() MethodID { return ExchangeDeclareID }

func (m *ExchangeDeclare) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Exchange, &m.Type)
	c.bits(&m.Passive, &m.Durable, &m.AutoDelete, &m.Internal, &m.NoWait)
	c.table(&m.Arguments)
}

// ExchangeDelete is exchange.delete.
type ExchangeDelete struct {
	Exchange         string
	IfUnused, NoWait bool
}

// ID implements Method.
func (*ExchangeDelete) ID() MethodID { return ExchangeDeleteID }

func (m *ExchangeDelete) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Exchange)
	c.bits(&m.IfUnused, &m.NoWait)
}

// ExchangeBind is exchange.bind.
type ExchangeBind struct {
	Destination string
	Source      string
	RoutingKey  string
	NoWait      bool
	Arguments   Table
}

// ID implements Method.
func (*ExchangeBind) ID() MethodID { return ExchangeBindID }

func (m *ExchangeBind) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Destination, &m.Source, &m.RoutingKey)
	c.bits(&m.NoWait)
	c.table(&m.Arguments)
}

// ExchangeUnbind is exchange.unbind.
type ExchangeUnbind struct {
	Destination string
	Source      string
	RoutingKey  string
	NoWait      bool
	Arguments   Table
}

// ID implements Method.
func (*ExchangeUnbind) ID() MethodID { return ExchangeUnbindID }

func (m *ExchangeUnbind) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Destination, &m.Source, &m.RoutingKey)
	c.bits(&m.NoWait)
	c.table(&m.Arguments)
}

// QueueDeclare is queue.declare.
type QueueDeclare struct {
	Queue                                           string
	Passive, Durable, Exclusive, AutoDelete, NoWait bool
	Arguments                                       Table
}

// ID implements Method.
func (*QueueDeclare) ID() MethodID { return QueueDeclareID }

func (m *QueueDeclare) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue)
	c.bits(&m.Passive, &m.Durable, &m.Exclusive, &m.AutoDelete, &m.NoWait)
	c.table(&m.Arguments)
}

// QueueDeclareOK is queue.declare-ok.
type QueueDeclareOK struct {
	Queue     string
	Messages  uint32
	Consumers uint32
}

// ID implements Method.
func (*QueueDeclareOK) ID() MethodID { return QueueDeclareOKID }

func (m *QueueDeclareOK) visit(c *codec) {
	c.shortStrings(&m.Queue)
	number(c, &m.Messages, 4)
	number(c, &m.Consumers, 4)
}

// QueueBind is queue.bind.
type QueueBind struct {
	Queue      string
	Exchange   string
	RoutingKey string
	NoWait     bool
	Arguments  Table
}

// ID implements Method.
func (*QueueBind) ID() MethodID { return QueueBindID }

func (m *QueueBind) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue, &m.Exchange, &m.RoutingKey)
	c.bits(&m.NoWait)
	c.table(&m.Arguments)
}

// QueuePurge is queue.purge.
type QueuePurge struct {
	Queue  string
	NoWait bool
}

// ID implements Method.
func (*QueuePurge) ID() MethodID { return QueuePurgeID }

func (m *QueuePurge) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue)
	c.bits(&m.NoWait)
}

// QueuePurgeOK is queue.purge-ok.
type QueuePurgeOK struct {
	Messages uint32
}

// ID implements Method.
func (*QueuePurgeOK) ID() MethodID { return QueuePurgeOKID }

func (m *QueuePurgeOK) visit(c *codec) {
	number(c, &m.Messages, 4)
}

// QueueDelete is queue.delete.
type QueueDelete struct {
	Queue                     string
	IfUnused, IfEmpty, NoWait bool
}

// ID implements Method.
func (*QueueDelete) ID() MethodID { return QueueDeleteID }

func (m *QueueDelete) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue)
	c.bits(&m.IfUnused, &m.IfEmpty, &m.NoWait)
}

// QueueDeleteOK is queue.delete-ok.
type QueueDeleteOK struct {
	Messages uint32
}

// ID implements Method.
func (*QueueDeleteOK) ID() MethodID { return QueueDeleteOKID }

func (m *QueueDeleteOK) visit(c *codec) {
	number(c, &m.Messages, 4)
}

// QueueUnbind is queue.unbind.
type QueueUnbind struct {
	Queue      string
	Exchange   string
	RoutingKey string
	Arguments  Table
}

// ID implements Method.
func (*QueueUnbind) ID() MethodID { return QueueUnbindID }

func (m *QueueUnbind) visit(c *codec) {
	c.reserved(2)
	c.shortStrings(&m.Queue, &m.Exchange, &m.RoutingKey)
	c.table(&m.Arguments)
}

// The standard types of exchange that sidecars treat apart.
const (
	Direct = "direct"
	Fanout = "fanout"
	Topic  = "topic"
	// HeadersType routes by headers.
	HeadersType = "headers"
)

// Persistent is the delivery mode of a message that survives a restart.
const Persistent = 2
