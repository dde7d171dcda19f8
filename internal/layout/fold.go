package layout

import (
	"cmp"
	"errors"
	"fmt"
)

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
	// Requests counts the requests for a snapshot since the last one.
	Requests int

	// records and bytes count from the last snapshot, or from the last request for one.
	records, bytes int
	// asked is the nonce of the record whose author is to append a snapshot. Only one sidecar
	// is asked, since many snapshots could make retention remove records that are still needed.
	asked string
}

// Resume folds a run of entries that reaches the log's end. It fails when the
// run neither starts the log nor holds a snapshot that it continues.
func Resume(entries []Entry, verdict func(nonce string, err error)) (*Fold, bool) {
	fold := &Fold{State: &State{}}
	if len(entries) > 0 && entries[0].Offset > 0 && !fold.findStart(entries) {
		return nil, false
	}
	fold.applyNew(entries, verdict)
	return fold, true
}

// Continue folds a run of entries onto a copy of f. It fails when entries
// between the two are missing, or the run ends before f does.
func (f *Fold) Continue(entries []Entry, verdict func(nonce string, err error)) (*Fold, bool) {
	if len(entries) == 0 || f.Next < entries[0].Offset || f.Next > entries[len(entries)-1].Offset+1 {
		return nil, false
	}
	fold := *f
	fold.applyNew(entries, verdict)
	return &fold, true
}

func (f *Fold) applyNew(entries []Entry, verdict func(nonce string, err error)) {
	for _, entry := range entries {
		if entry.Offset >= f.Next {
			verdict(f.Apply(entry))
		}
	}
}

func (f *Fold) findStart(entries []Entry) bool {
	for _, entry := range entries {
		record, _, err := Decode(entry.Data)
		f.Newer = errors.Is(err, ErrNewer)
		if f.Newer {
			return true
		}
		switch r := record.(type) {
		case Snapshot:
			if r.Through+1 >= entries[0].Offset && r.Through < entry.Offset {
				f.State, f.Next = r.State, r.Through+1
				return true
			}
		case Restore:
			if r.Afresh {
				f.Next = entry.Offset
				return true
			}
		}
	}
	return false
}

// Apply folds the next entry, and returns the verdict on its record.
func (f *Fold) Apply(entry Entry) (nonce string, verdict error) {
	f.Next = entry.Offset + 1
	f.records++
	f.bytes += len(entry.Data)
	record, nonce, err := Decode(entry.Data)
	f.Newer = f.Newer || errors.Is(err, ErrNewer)
	if f.Newer {
		return nonce, ErrNewer
	}
	switch r := record.(type) {
	case nil:
		return "", err
	case Snapshot:
		if r.Through >= entry.Offset {
			// It was meant for a log that has been deleted.
			return nonce, ErrStale
		}
		f.records, f.bytes, f.Requests = int(entry.Offset-r.Through), 0, 0
		return nonce, nil
	case Restore:
		if r.Afresh {
			f.State, f.Requests = &State{}, 0
		}
		f.State, verdict = f.State.restore(r, fmt.Sprint(nonce, "@", entry.Offset))
		return nonce, verdict
	case Note:
		if r.Key == SnapshotRequest().Key {
			f.Requests++
		}
	}
	if nonce != "" && (f.records >= SnapshotRecords || f.bytes >= snapshotBytes) {
		f.records, f.bytes, f.asked = 0, 0, nonce
	}
	f.State, verdict = f.State.Apply(record)
	return nonce, verdict
}

// Snapshot returns a snapshot record when the author of this nonce is to append one.
func (f *Fold) Snapshot(nonce string) (Snapshot, bool) {
	return f.Record(), !f.Newer && f.asked == nonce
}

// Record is a snapshot of the fold.
func (f *Fold) Record() Snapshot { return Snapshot{Through: f.Next - 1, State: f.State} }

// FoldOf is the fold that a snapshot was taken of.
func FoldOf(data []byte) (*Fold, error) {
	record, _, err := Decode(data)
	snapshot, ok := record.(Snapshot)
	if !ok || !snapshot.State.Founded() {
		return nil, cmp.Or(err, ErrSkip)
	}
	return &Fold{State: snapshot.State, Next: snapshot.Through + 1}, nil
}
