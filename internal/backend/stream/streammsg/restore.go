package streammsg

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	restoreVersion = 1
	flagUnsetMode  = 1
)

var errRestore = errors.New("the annotation " + keyRestore + " is malformed")

// restoration is what the broker's mapping loses. It is stored as a version
// octet, a flags octet and a 0-9-1 property list.
type restoration struct {
	unsetMode bool
	// set replaces properties. Its headers replace those of the same names.
	set wire.Properties
}

func (r *restoration) needed() bool {
	return r.unsetMode || slices.ContainsFunc(r.set[:], func(property []byte) bool { return property != nil })
}

func (r *restoration) append(dst []byte) []byte {
	var flags byte
	if r.unsetMode {
		flags = flagUnsetMode
	}
	return r.set.Append(append(dst, restoreVersion, flags))
}

// parse trusts nothing, since anybody who may write the stream can write this.
func (r *restoration) parse(v value) error {
	// A message that went through a 0-9-1 shovel has it as a string.
	if v.kind() != codeBinary && v.kind() != codeString || len(v.data) < 2 {
		return errRestore
	}
	if v.data[0] != restoreVersion {
		return fmt.Errorf("the annotation %s has version %d, which needs a newer shardproxy", keyRestore, v.data[0])
	}
	r.unsetMode = v.data[1] == flagUnsetMode
	if v.data[1] > flagUnsetMode || wire.ParseProperties(v.data[2:], &r.set) != nil || r.set.Headers().Validate() != nil {
		return errRestore
	}
	for _, property := range [...]wire.Property{wire.UserID, wire.AppID, wire.ReplyTo, wire.Priority, wire.ContentType, wire.ContentEncoding} {
		if r.set[property] != nil {
			// The mapping loses none of these, so every reader must see the same.
			return errRestore
		}
	}
	return nil
}

func (r *restoration) apply(p *wire.Properties) {
	if r.unsetMode {
		p[wire.DeliveryMode] = nil
	}
	for property, value := range r.set {
		if value != nil && wire.Property(property) != wire.Headers {
			p[property] = value
		}
	}
}
