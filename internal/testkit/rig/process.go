package rig

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Ports come from below the kernel's ephemeral range, so that no outgoing
	// connection takes one while its server restarts.
	lowestPort   = 16000
	portPairs    = 4500
	portAttempts = 200

	// logTailLines is how much of a log a failed test prints.
	logTailLines = 120
)

// FreePort reserves a loopback port, TCP and UDP, until the test ends. Holding
// the next port up is what tells other processes that it is taken.
func FreePort(t T) int {
	t.Helper()
	for range portAttempts {
		port := lowestPort + 2*rand.IntN(portPairs)
		claim, err := net.Listen("tcp", loopback(port+1))
		if err != nil {
			continue
		}
		if isFree(loopback(port)) {
			t.Cleanup(func() { _ = claim.Close() })
			return port
		}
		_ = claim.Close()
	}
	t.Fatalf("no free port in %d attempts", portAttempts)
	return 0
}

// FreeAddress is FreePort as host:port.
func FreeAddress(t T) string {
	t.Helper()
	return loopback(FreePort(t))
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func isFree(address string) bool {
	stream, err := net.Listen("tcp", address)
	if err != nil {
		return false
	}
	_ = stream.Close()
	packets, err := net.ListenPacket("udp", address)
	return err == nil && packets.Close() == nil
}

// Listening reports whether a TCP address accepts connections.
func Listening(address string) bool {
	socket, err := net.DialTimeout("tcp", address, time.Second)
	return err == nil && socket.Close() == nil
}

// TempDir makes a folder that is removed when the test ends.
func TempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "shardproxy-rig-")
	Check(t, "make a folder", err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Process is a child that never outlives this process.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// StartProcess starts cmd, and kills its process group when the test ends.
func StartProcess(t T, cmd *exec.Cmd) *Process {
	t.Helper()
	p := startProcess(t, cmd)
	t.Cleanup(p.Kill)
	return p
}

func startProcess(t T, cmd *exec.Cmd) *Process {
	t.Helper()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	Check(t, "start "+cmd.Path, cmd.Start())
	p := &Process{cmd: cmd, exited: make(chan struct{})}
	// However this process ends, the pipe closes and the watcher wakes.
	watcher := exec.Command("sh", "-c", `read _ || kill -s KILL -- "-$0"`, strconv.Itoa(p.Pid()))
	watcher.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	lifeline, err := watcher.StdinPipe()
	if err == nil {
		err = watcher.Start()
	}
	if err != nil {
		t.Fatalf("watch %s: %v", cmd.Path, errors.Join(err, cmd.Process.Kill()))
	}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait()
		_, _ = io.WriteString(lifeline, "\n")
		_ = watcher.Wait()
	}()
	return p
}

// Pid is the process id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill sends SIGKILL to the process group and waits for the end.
func (p *Process) Kill() {
	if !p.Exited() {
		_ = syscall.Kill(-p.Pid(), syscall.SIGKILL)
	}
	<-p.exited
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Done closes when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.exited }

// Wait returns the exit code, which is -1 after death by a signal.
func (p *Process) Wait(t T) int {
	t.Helper()
	if !p.endsWithin(Patience) {
		t.Fatalf("%s still runs after %s", p.cmd.Path, Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

func (p *Process) endsWithin(limit time.Duration) bool {
	select {
	case <-p.exited:
		return true
	case <-time.After(limit):
		return false
	}
}

// CPU is the processor time used so far. It needs Linux.
func (p *Process) CPU(t T) time.Duration {
	t.Helper()
	// This is clock_getcpuclockid(3), far finer than the ticks in /proc.
	var used unix.Timespec
	Check(t, "read processor time", unix.ClockGettime(int32(^p.Pid()<<3|2), &used))
	return time.Duration(used.Nano())
}

// Memory is the resident size in bytes, now and at its peak. It needs Linux.
func (p *Process) Memory(t T) (now, peak int64) {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	Check(t, "read the state of "+p.cmd.Path, err)
	for line := range strings.Lines(string(text)) {
		_, _ = fmt.Sscanf(line, "VmRSS: %d", &now)
		_, _ = fmt.Sscanf(line, "VmHWM: %d", &peak)
	}
	return now << 10, peak << 10
}

// logFile collects the output of a process over its restarts.
type logFile string

// start runs cmd with its output added to the log.
func (l logFile) start(t T, cmd *exec.Cmd) *Process {
	t.Helper()
	file, err := os.OpenFile(string(l), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	Check(t, "open a log", err)
	defer func() { _ = file.Close() }()
	cmd.Stdout, cmd.Stderr = file, file
	return startProcess(t, cmd)
}

// Log returns all that the process has written, over all its restarts.
func (l logFile) Log() string {
	text, _ := os.ReadFile(string(l))
	return string(text)
}

// tail leaves out a dump of goroutines, which would push out all that was logged.
func (l logFile) tail() string {
	logged, _, _ := strings.Cut(l.Log(), "SIGQUIT: quit\n")
	lines := strings.Split(logged, "\n")
	return strings.Join(lines[max(0, len(lines)-logTailLines):], "\n")
}

func writeFile(t T, path, text string) string {
	t.Helper()
	Check(t, "write "+path, os.WriteFile(path, []byte(text), 0o600))
	return path
}
