// Package rig sets up the real parts that tests, the demo and the benchmarks
// run against: brokers, sidecar processes and faulty links. All of them are on
// loopback, and end with the test that asked for them.
package rig

import (
	"context"
	"flag"
	"fmt"
	"hash/crc32"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// Patience is how long the rig waits for something that should happen soon.
const Patience = 60 * time.Second

// The pause between two looks at a condition grows, since many of them cost the broker a request.
const firstPoll, lastPoll = 10 * time.Millisecond, 150 * time.Millisecond

// T is the part of testing.TB that the rig needs. Run gives programs one.
type T interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// scope is a T outside a test.
type scope struct {
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

// process owns what all tests of a process share.
var process scope

func (s *scope) Helper()      {}
func (s *scope) Failed() bool { return s.failed.Load() }

func (s *scope) Cleanup(cleanup func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, cleanup)
}

func (s *scope) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (s *scope) Errorf(format string, args ...any) {
	s.failed.Store(true)
	s.Logf(format, args...)
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

// spawn runs work in a goroutine, which Fatalf may end.
func spawn(work func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	return done
}

func (s *scope) close() {
	for {
		s.mu.Lock()
		last := len(s.cleanups) - 1
		if last < 0 {
			s.mu.Unlock()
			return
		}
		cleanup := s.cleanups[last]
		s.cleanups = s.cleanups[:last]
		s.mu.Unlock()
		<-spawn(cleanup)
	}
}

// leastParallel keeps two cores busy, as tests mostly wait for the broker's and the sidecars' timers.
const leastParallel = 5

// Main runs a package's tests, stops what they shared, and exits.
func Main(m *testing.M) {
	// The flags are parsed later, so -parallel still decides.
	if err := flag.Set("test.parallel", strconv.Itoa(max(leastParallel, runtime.GOMAXPROCS(0)))); err != nil {
		panic(err)
	}
	code := m.Run()
	process.close()
	os.Exit(code)
}

// Run runs a program's body like a test, cleans up, also after an interrupt,
// and returns the exit code.
func Run(body func(T)) int {
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	defer process.close()
	program := &interruptible{interrupted: interrupted}
	select {
	case <-spawn(func() { body(program) }):
	case <-interrupted.Done():
		process.Logf("interrupted; cleaning up")
	}
	program.close()
	if program.Failed() || interrupted.Err() != nil {
		return 1
	}
	return 0
}

// interruptible keeps quiet about the failures that an early clean-up causes.
type interruptible struct {
	scope
	interrupted context.Context
}

func (p *interruptible) Errorf(format string, args ...any) {
	if p.interrupted.Err() == nil {
		p.scope.Errorf(format, args...)
	}
}

func (p *interruptible) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

// step is a T whose clean-ups belong to another scope.
type step struct {
	T
	own *scope
}

func (s step) Cleanup(cleanup func()) { s.own.Cleanup(cleanup) }

// lasting is a T for making what outlives its test.
type lasting struct{ step }

// Failed is false because a test that has ended can print no log.
func (lasting) Failed() bool { return false }

func sharedBy(t T) T { return lasting{step{t, &process}} }

// Step runs body and then the clean-ups that it asked for, like a subtest.
func Step(t T, body func(T)) {
	s := step{t, &scope{}}
	t.Cleanup(s.own.close)
	defer s.own.close()
	body(s)
}

// Eventually waits for condition, and fails after Patience.
func Eventually(t T, what string, condition func() bool) {
	t.Helper()
	Within(t, Patience, what, condition)
}

// Within waits for condition, and fails after limit.
func Within(t T, limit time.Duration, what string, condition func() bool) {
	t.Helper()
	for began := time.Now(); !condition(); time.Sleep(min(firstPoll+time.Since(began)/5, lastPoll)) {
		if time.Since(began) > limit {
			t.Fatalf("waited %s in vain: %s", limit, what)
		}
	}
}

// Receive waits for a value, and fails if none comes or the channel closes.
func Receive[V any](t T, from <-chan V) (value V) {
	t.Helper()
	open := false
	select {
	case value, open = <-from:
	case <-time.After(Patience):
		t.Fatalf("nothing arrived")
	}
	if !open {
		t.Fatalf("the channel closed")
	}
	return value
}

var notCore sync.Map

// NotCore leaves a test out of the -short run.
func NotCore(t testing.TB) {
	if testing.Short() {
		t.Skip("not a core test")
	}
	notCore.Store(t.Name(), true)
}

// Backends lists the backends for a test that fits them all. To save time, it gets a single one,
// picked by its name, in a -short run or if it is no core test. With TEST_LONG it gets all.
func Backends(t testing.TB) []string {
	all := []string{"classic", "quorum", "stream"}
	if _, marked := notCore.Load(t.Name()); Long() || !marked && !testing.Short() {
		return all
	}
	return []string{all[crc32.ChecksumIEEE([]byte(t.Name()))%uint32(len(all))]}
}

// Long reports whether TEST_LONG asks for scenarios at full size, and for those that take minutes.
func Long() bool { return os.Getenv("TEST_LONG") == "1" }

// OnlyLong leaves a test to runs with TEST_LONG.
func OnlyLong(t testing.TB, why string) {
	if !Long() {
		t.Skip(why + "; set TEST_LONG=1")
	}
}

// Check fails at once on an error.
func Check(t T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}

// Missing skips a test that lacks a program. With CI=true it fails instead.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s is missing, and with CI=true no test may skip for that", what)
	}
	t.Skipf("%s is missing", what)
}
