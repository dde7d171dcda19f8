package layout

import (
	"reflect"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// meaningful lists the queue arguments that change what a sharded queue does.
var meaningful = []string{
	"x-message-ttl", "x-dead-letter-exchange", "x-dead-letter-routing-key", "x-dead-letter-strategy",
	"x-max-length", "x-max-length-bytes", "x-max-priority", "x-overflow", "x-delivery-limit", "x-queue-type",
}

// Inequivalent names the first meaningful argument that differs, or returns "".
func Inequivalent(a, b wire.Table) string {
	read := func(arguments wire.Table, name string) any {
		value, present := arguments.Get(name)
		if !present || name == "x-queue-type" && string(value.Data) == string(routing.Classic) {
			return nil
		}
		return value.Decoded()
	}
	for _, name := range meaningful {
		if !reflect.DeepEqual(read(a, name), read(b, name)) {
			return name
		}
	}
	return ""
}

// Overlay merges tables. Of fields with one name, the first counts.
func Overlay(tables ...wire.Table) wire.Table {
	var merged wire.Table
	taken := map[string]bool{}
	for _, table := range tables {
		for name, value := range table.All() {
			if !taken[string(name)] {
				taken[string(name)] = true
				merged = merged.Append(string(name), value)
			}
		}
	}
	return merged
}
