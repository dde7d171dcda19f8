package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
)

func poolOf(name string, shards int, published uint64) *status.Pool {
	reports := make([]status.ShardReport, shards)
	for i := range reports {
		reports[i] = status.ShardReport{Name: fmt.Sprint(i), Role: status.RoleActive, Published: published}
	}
	reports[shards-1].Unacked, reports[shards-1].BlockedSeconds = 1, 95
	pool := status.Merge([]status.Report{{Member: name, Queues: []status.QueueReport{{
		VHost: name, Name: name, Consumers: 1, HotKeys: []status.HotKey{{Key: name}}, Blockers: []string{name},
		Generations: []status.GenerationReport{{ID: "g", Key: name, Shards: reports}},
	}}}})
	return &pool
}

func TestStatusFitsAScreenAndNeutralisesNames(t *testing.T) {
	for _, shards := range []int{4, 1024} {
		text := renderStatus(poolOf("a\x1b[2J\nforged\u202e\xff", shards, 0), &status.Pool{})
		if strings.Count(text, "\n") > 30 || !strings.Contains(text, "blocked 1m35s") ||
			strings.ContainsAny(text, "\x1b\u202e") || strings.Contains(text, "\nforged") {
			t.Errorf("%d shards:\n%s", shards, text)
		}
	}
}

func TestStatusShowsRatesBetweenTwoLooks(t *testing.T) {
	before, after := poolOf("orders", 2, 100), poolOf("orders", 2, 300)
	after.Time = before.Time.Add(2 * time.Second)
	if text := renderStatus(after, before); strings.Count(text, " 100/s") != 2 {
		t.Error(text)
	}
}

func TestStatusRefusesOtherDocuments(t *testing.T) {
	for body, want := range map[string]string{"<html>": "no sidecar's status", "{}": "no sidecar's status", `{"format":2}`: "format 2"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, body) }))
		output, code := runLine(t, newRootCommand(), "status --admin "+server.Listener.Addr().String())
		server.Close()
		if code != exitFailure || !strings.Contains(output, want) {
			t.Errorf("%s: exit %d, %s", body, code, output)
		}
	}
}
