package wire

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
)

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func sampleMethods() []Method {
	table, reason := Table{}.Append("a", Long(1)), Error{Code: NotFound, Text: "gone", Cause: QueueDeclareID}
	return []Method{
		&ConnectionStart{Minor: 9, Properties: table, Mechanisms: "PLAIN", Locales: "en_US"},
		&ConnectionStartOK{Properties: table, Mechanism: "PLAIN", Response: "\x00a\x00b", Locale: "en_US"},
		&ConnectionSecureOK{Response: "r"}, &ConnectionTune{1, 2, 3}, &ConnectionTuneOK{4, 5, 6}, &ConnectionOpen{VHost: "/"},
		&ConnectionClose{reason}, &ConnectionBlocked{"memory"}, &ChannelOpen{}, &ChannelClose{reason},
		&ExchangeDeclare{Exchange: "x", Type: "topic", Durable: true, NoWait: true, Arguments: table},
		&ExchangeDelete{Exchange: "x", NoWait: true}, &ExchangeBind{"d", "s", "k", true, table}, &ExchangeUnbind{"d", "s", "k", false, table},
		&QueueDeclare{Queue: "q", Passive: true, AutoDelete: true, Arguments: table}, &QueueDeclareOK{"q", 1, 2},
		&QueueBind{"q", "x", "k", true, table}, &QueueUnbind{"q", "x", "k", table}, &QueuePurge{"q", true}, &QueuePurgeOK{3},
		&QueueDelete{Queue: "q", IfEmpty: true}, &QueueDeleteOK{4}, &BasicQos{1, 2, true},
		&BasicConsume{Queue: "q", Tag: "t", NoAck: true, Arguments: table}, &BasicConsumeOK{"t"}, &BasicCancel{"t", true}, &BasicCancelOK{"t"},
		&BasicReturn{312, "NO_ROUTE", "x", "k"}, &BasicGet{"q", true}, &BasicGetOK{1 << 40, true, "x", "k", 5}, &BasicGetEmpty{},
		&BasicRecover{true}, &ConfirmSelect{true},
	}
}

func blank(method Method) Method {
	return reflect.New(reflect.TypeOf(method).Elem()).Interface().(Method)
}

func methodFrame(channel uint16, id MethodID, arguments []byte) Frame {
	return endFrame(append(beginMethod(nil, channel, id), arguments...), 0)
}

func TestMethodsRoundTripAndNeedTheirExactLength(t *testing.T) {
	for _, method := range sampleMethods() {
		frame, decoded := Frame(AppendMethod([]byte("before"), 513, method)[len("before"):]), blank(method)
		arguments := slices.Clone(frame.arguments())
		must(t, Decode(frame, decoded))
		if channel := frame.Channel(); channel != 513 {
			t.Errorf("%T is on channel %d", method, channel)
		}
		if clear(frame); !reflect.DeepEqual(decoded, method) {
			t.Errorf("%+v came back as %+v", method, decoded)
		}
		for size := range len(arguments) + 2 {
			if err := Decode(methodFrame(1, method.ID(), append(arguments, 0)[:size]), blank(method)); (err == nil) != (size == len(arguments)) {
				t.Errorf("%T with %d of %d bytes: %v", method, size, len(arguments), err)
			}
		}
	}
}

func TestSetDeliveryTag(t *testing.T) {
	m := &Message{Exchange: "x", RoutingKey: "k"}
	for _, encode := range []func(uint64) []byte{
		func(tag uint64) []byte { return AppendDeliver(nil, 1, "consumer", tag, true, m) },
		func(tag uint64) []byte { return AppendMethod(nil, 1, &BasicGetOK{Tag: tag, Exchange: "x"}) },
	} {
		frame := encode(1)
		if SetDeliveryTag(frame, 1<<50); !bytes.Equal(frame, encode(1<<50)) {
			t.Errorf("% x", frame)
		}
	}
}

func FuzzMethods(f *testing.F) {
	methods := sampleMethods()
	for _, method := range methods {
		f.Add(Frame(AppendMethod(nil, 1, method)).arguments())
	}
	f.Add(Frame(AppendPublish(nil, 1, "x", "k", true)).arguments())
	f.Add(Frame(AppendDeliver(nil, 1, "t", 1, true, &Message{})).arguments())
	f.Add(Frame(Settle{Method: BasicNackID, Requeue: true}.Append(nil, 1)).arguments())
	f.Fuzz(func(t *testing.T, arguments []byte) {
		for _, method := range methods {
			first, second := blank(method), blank(method)
			if Decode(methodFrame(1, method.ID(), arguments), first) == nil {
				if err := Decode(AppendMethod(nil, 1, first), second); err != nil || !reflect.DeepEqual(first, second) {
					t.Errorf("%+v came back as %+v, %v", first, second, err)
				}
			}
		}
		if p, err := ParsePublish(methodFrame(1, BasicPublishID, arguments)); err == nil && len(p.Exchange)+len(p.RoutingKey)+5 != len(arguments) {
			t.Errorf("publish %+v", p)
		}
		if d, err := ParseDeliver(methodFrame(1, BasicDeliverID, arguments)); err == nil && len(d.ConsumerTag)+len(d.Exchange)+len(d.RoutingKey)+12 != len(arguments) {
			t.Errorf("deliver %+v", d)
		}
		for _, id := range []MethodID{BasicAckID, BasicNackID, BasicRejectID} {
			if settle, err := ParseSettle(methodFrame(1, id, arguments)); err == nil {
				if again, _ := ParseSettle(settle.Append(nil, 1)); again != settle {
					t.Errorf("%+v came back as %+v", settle, again)
				}
			}
		}
	})
}
