package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/admin/doctor"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestDoctorExitsWithOneOnAFault(t *testing.T) {
	line := "doctor --management=off --broker=amqp://me:hunter2@" + rig.FreeAddress(t) + "/%1b"
	text, code := runLine(t, newRootCommand(), line)
	if code != exitFailure || !strings.Contains(text, "FAULT broker-unreachable") || !strings.Contains(text, "fix: ") ||
		strings.Contains(text, "hunter2") || strings.Contains(text, "\x1b") {
		t.Errorf("exit %d, %q", code, text)
	}
	text, code = runLine(t, newRootCommand(), line+" --json")
	var report doctor.Report
	if err := json.NewDecoder(strings.NewReader(text)).Decode(&report); err != nil || code != exitFailure || report.Count(doctor.Fault) != 1 {
		t.Errorf("exit %d, %v, %q", code, err, text)
	}
}
