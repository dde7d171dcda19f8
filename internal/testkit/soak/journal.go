package soak

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// journal records what the soak did and what its apps met.
type journal struct {
	progress io.Writer

	mu       sync.Mutex
	text     strings.Builder
	breaches []string
}

func (j *journal) note(format string, args ...any) string {
	line := time.Now().Format("15:04:05.000 ") + fmt.Sprintf(format, args...) + "\n"
	j.mu.Lock()
	defer j.mu.Unlock()
	j.text.WriteString(line)
	return line
}

// announce is note for what a watcher wants to see.
func (j *journal) announce(format string, args ...any) {
	_, _ = io.WriteString(j.progress, j.note(format, args...))
}

// breach notes a broken promise. Apps may outlive a test, so they cannot fail it themselves.
func (j *journal) breach(format string, args ...any) {
	line := j.note(format, args...)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.breaches = append(j.breaches, line)
}

func (j *journal) read() (text string, breaches []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.String(), slices.Clone(j.breaches)
}

// keepEvidence saves the journal and all logs, with each sidecar's status and
// goroutines. It ends the sidecars.
func (p *pool) keepEvidence() {
	dir, err := os.MkdirTemp("", "shardproxy-soak-")
	rig.Check(p.t, "make a folder", err)
	save := func(name, text string) {
		rig.Check(p.t, "save "+name, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	text, _ := p.journal.read()
	save("journal.log", text)
	for _, node := range p.cluster.Nodes {
		save(node.Name+".log", node.Log())
	}
	for _, m := range p.members {
		m.Thaw()
		report, _ := m.Get("/status.json")
		save(m.Name+".json", report)
	}
	for _, m := range p.members {
		m.Signal(syscall.SIGQUIT)
		m.Wait(p.t)
		save(m.Name+".log", m.Log())
	}
	p.journal.announce("the logs are in %s", dir)
}
