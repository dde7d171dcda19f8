package rig

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"time"
)

const (
	watchInterval = 2 * time.Second
	// stuckAnswers in a row make a stall. A sidecar that was just thawed, or starved by the machine, gives one.
	stuckAnswers = 3
	// stackLines is how much of each stack is printed.
	stackLines = 24
)

// watch fails the test when a sidecar's /healthz says that its data path is stuck. It then ends the
// sidecar, so that the test does not wait out its patience. The watch ends with the process.
func (s *Sidecar) watch(t T, process *Process) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := spawn(func() {
		if reason := awaitStall(ctx, process.Done(), s.AdminURL()+"/healthz", watchInterval); reason != "" {
			t.Errorf("%s has stalled (%s), with these goroutines:\n%s", s.Name, reason, s.quit(process))
		}
	})
	t.Cleanup(func() {
		cancel()
		<-ended
	})
}

// awaitStall returns the sidecar's reason, or "" when the watch is over. No answer is no stall, as tests freeze sidecars.
func awaitStall(ctx context.Context, exited <-chan struct{}, url string, interval time.Duration) (reason string) {
	for answers := 0; answers < stuckAnswers; answers++ {
		select {
		case <-ctx.Done():
			return ""
		case <-exited:
			return ""
		case <-time.After(interval):
		}
		if reason = askWhyStuck(ctx, url); reason == "" {
			answers = -1
		}
	}
	return reason
}

func askWhyStuck(ctx context.Context, url string) string {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return ""
	}
	response, err := adminClient.Do(request)
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusServiceUnavailable {
		return ""
	}
	reason, _ := io.ReadAll(response.Body)
	return strings.TrimSpace(string(reason))
}

// quit ends a sidecar with SIGQUIT, on which Go prints every goroutine, and returns those.
func (s *Sidecar) quit(process *Process) string {
	before := len(s.Log())
	process.Signal(syscall.SIGCONT)
	process.Signal(syscall.SIGQUIT)
	process.endsWithin(Patience)
	return condense(s.Log()[before:])
}

var (
	goroutineStack = regexp.MustCompile(`(?m)^goroutine \d+ .*\[([^],]*).*\]:\n((?:.+\n)+)`)
	runtimeFrame   = regexp.MustCompile(`(?m)^(created by )?(internal/)?runtime[./].*\n.*\n`)
	// frameDetail is what differs between goroutines that wait in the same place.
	frameDetail = regexp.MustCompile(`(?m)\([^()]*\)$| \+0x.*$| fp=0x.*$| in goroutine \d+$`)
)

// condense prints each different stack of a dump once, with its count, and without the runtime's own frames.
func condense(dump string) string {
	var stacks []string
	counts := map[string]int{}
	for _, match := range goroutineStack.FindAllStringSubmatch(dump, -1) {
		frames := strings.SplitAfter(frameDetail.ReplaceAllString(runtimeFrame.ReplaceAllString(match[2], ""), ""), "\n")
		stack := "[" + match[1] + "]\n" + strings.Join(frames[:min(len(frames), stackLines)], "")
		if counts[stack]++; counts[stack] == 1 && len(frames) > 1 {
			stacks = append(stacks, stack)
		}
	}
	var text strings.Builder
	for _, stack := range stacks {
		fmt.Fprintf(&text, "%d × %s", counts[stack], stack)
	}
	return text.String()
}
