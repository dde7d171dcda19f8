package rig

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestWatchdogTakesOnlyALastingComplaintForAStall(t *testing.T) {
	for answers, want := range map[string]string{"ss.ss.ss": "", "..s.sss": "stuck: a lock"} {
		ctx, cancel := context.WithCancel(t.Context())
		var asked atomic.Int32
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if i := int(asked.Add(1)) - 1; i >= len(answers) {
				cancel()
			} else if answers[i] == 's' {
				http.Error(w, "stuck: a lock", http.StatusServiceUnavailable)
			}
		}))
		if got := awaitStall(ctx, nil, server.URL, time.Millisecond); got != want {
			t.Errorf("the answers %q gave %q, want %q", answers, got, want)
		}
		cancel()
		server.Close()
	}
}

func TestAFrozenSidecarGivesItsGoroutines(t *testing.T) {
	s := StartSidecar(t, Shared(t).NewVHost(t), SidecarOptions{})
	s.Freeze()
	if stacks := s.quit(s.Process); !strings.Contains(stacks, "proxy/server.go:") || strings.Contains(stacks, "0x") || strings.Contains(stacks, "runtime.gopark") {
		t.Errorf("want the listener's stack, with no addresses and no frames of the runtime, and got:\n%s", stacks)
	}
}
