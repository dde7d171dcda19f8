package wire

import (
	"bytes"
	"reflect"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
)

func TestEditsLeaveTheOriginalAlone(t *testing.T) {
	table := Table{}.Append("a", String("one")).Append("x-b", Bool(true)).Append("a", Long(2))
	original := bytes.Clone(table)
	if got := table.With("a", Long(3)).Decoded(); !reflect.DeepEqual(got, map[string]any{"a": int64(3), "x-b": true}) {
		t.Error(got)
	}
	if table.Without("x-b").HasPrefixed("x-") || !table.HasPrefixed("x-") {
		t.Error("Without or HasPrefixed is wrong")
	}
	if !bytes.Equal(table, original) || table.Text("a") != "one" || !table.Flag("x-b") || table.Flag("a") || table.Text("none") != "" {
		t.Errorf("%q", table)
	}
}

func TestIntegersKeepTheirSign(t *testing.T) {
	for letter, want := range map[byte]int64{'b': -1, 's': -1, 'I': -1, 'l': -1, 'L': -1, 'B': 1<<8 - 1, 'u': 1<<16 - 1, 'i': 1<<32 - 1} {
		if got, ok := (Value{letter, bytes.Repeat([]byte{0xff}, valueSize(letter))}).Integer(); !ok || got != want {
			t.Errorf("%c: got %d, want %d", letter, got, want)
		}
	}
}

func TestValidate(t *testing.T) {
	value := Long(1)
	for range MaxNesting - 1 {
		value = Array(value)
	}
	must(t, Table{}.Append("a", value).Validate())
	for what, table := range map[string]Table{
		"too deep":        Table{}.Append("a", Array(value)),
		"unknown type":    Table("\x01a?"),
		"no value":        Table("\x01a"),
		"length past end": Table("\x01aS\xff\xff\xff\xff"),
		"bad inner table": Table{}.Append("a", Nested(Table("\x01aI\x00"))),
	} {
		if table.Validate() == nil {
			t.Errorf("%s passed", what)
		}
	}
}

func sampleTable() Table {
	return Table{}.Append("a", Array(Bool(true), Timestamp(1), Bytes([]byte{0}), Value{Type: 'V'}, Value{'D', []byte{1, 0, 0, 0, 7}})).
		Append("", Nested(Table{}.Append("b", String("c"))))
}

func FuzzTables(f *testing.F) {
	f.Add([]byte(sampleTable()))
	f.Add([]byte("\x01at"))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		table := Table(encoded)
		copied := table.Filter(func([]byte) bool { return true })
		if !bytes.HasPrefix(table, copied) {
			t.Fatalf("copied as %q", copied)
		}
		if table.Validate() == nil && (len(copied) != len(table) || forLibrary(table.Decoded()).(amqp.Table).Validate() != nil) {
			t.Fatal("a valid table cannot be copied or converted")
		}
	})
}

func FuzzProperties(f *testing.F) {
	f.Add(NoProperties)
	f.Add((&Properties{ContentType: {}, Headers: sampleTable(), Priority: {9}, CreationTime: Long(1).Data, ClusterID: {}}).Append(nil))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var properties Properties
		if ParseProperties(encoded, &properties) != nil {
			return
		}
		// The two lowest flags name no property.
		want := bytes.Clone(encoded)
		want[1] &^= 3
		if got := properties.Append(nil); !bytes.Equal(got, want) {
			t.Fatalf("came back as %q", got)
		}
	})
}
