package rig

import "testing"

func TestRacesAndCrashesInALogFail(t *testing.T) {
	for log, want := range map[string]bool{
		"ready\n==================\nWARNING: DATA RACE\nWrite at 0x1\n": true,
		"ready\npanic: nil map\n":              true,
		"fatal error: concurrent map writes\n": true,
		"level=INFO queue=\"panic: orders\"\n": false,
	} {
		var spy quiet
		if checkNoCrash(&spy, "sidecar", log); spy.Failed() != want {
			t.Errorf("%q: failed is %v", log, spy.Failed())
		}
	}
}

type quiet struct{ scope }

func (q *quiet) Errorf(string, ...any) { q.failed.Store(true) }
