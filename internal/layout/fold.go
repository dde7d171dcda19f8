package layout

import "errors"

// A snapshot is due after this many records or bytes, so that the last few
// hundred records always hold all that a starting sidecar needs.
const (
	SnapshotRecords = 256
	snapshotBytes   = 1 << 20
)

// Entry is a record at its place in the log.
type Entry struct {
	Offset int64
	Data   []byte
}

// Fold applies a log's entries in order.
type Fold struct {
	State *State
	// Next is the offset of the first entry not yet applied.
	Next int64
	// Newer is set at a record from a newer release. Nothing after it is applied.
	Newer bool

	// records and bytes count from the last snapshot, or from the last request for one.
	records, bytes int
	// asked is the nonce of the record whose author is to append a snapshot. If all
	// did, their snapshots could push the records that they continue with out of the log.
	asked string
}

// Resume folds a run of entries that reaches the log's end. It fails when the
// run neither starts the log nor holds a snapshot that it continues.
func Resume(entries []Entry, verdict func(nonce string, err error)) (*Fold, bool) {
	fold := &Fold{State: &State{}}
	if len(entries) > 0 && entries[0].Offset > 0 && !fold.restore(entries) {
		return nil, false
	}
	for _, entry := range entries {
		if entry.Offset >= fold.Next {
			verdict(fold.Apply(entry))
		}
	}
	return fold, true
}

func (f *Fold) restore(entries []Entry) bool {
	for _, entry := range entries {
		record, err := Decode(entry.Data)
		if errors.Is(err, ErrNewer) {
			f.Newer = true
			return true
		}
		if err == nil && record.Type == TypeSnapshot && record.Through+1 >= entries[0].Offset && record.Through < entry.Offset {
			f.State, f.Next = record.State, record.Through+1
			return true
		}
	}
	return false
}

// Apply folds the next entry, and returns the verdict on its record.
func (f *Fold) Apply(entry Entry) (nonce string, verdict error) {
	f.Next = entry.Offset + 1
	f.records++
	f.bytes += len(entry.Data)
	record, err := Decode(entry.Data)
	f.Newer = f.Newer || errors.Is(err, ErrNewer)
	switch {
	case f.Newer:
		return record.Nonce, ErrNewer
	case err != nil:
		return "", err
	case record.Type == TypeSnapshot:
		f.records, f.bytes = int(entry.Offset-record.Through), 0
		return record.Nonce, nil
	}
	if record.Nonce != "" && (f.records >= SnapshotRecords || f.bytes >= snapshotBytes) {
		f.records, f.bytes, f.asked = 0, 0, record.Nonce
	}
	f.State, verdict = f.State.Apply(record)
	return record.Nonce, verdict
}

// Snapshot returns a snapshot record when the author of this nonce is to append one.
func (f *Fold) Snapshot(nonce string) (Record, bool) {
	due := !f.Newer && f.asked == nonce
	return Record{Type: TypeSnapshot, Through: f.Next - 1, State: f.State}, due
}
