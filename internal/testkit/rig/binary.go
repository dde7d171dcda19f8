package rig

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// BinaryVariable names a shardproxy binary to use in place of building one.
const BinaryVariable = "TEST_SHARDPROXY_BINARY"

var built struct {
	sync.Mutex
	path string
}

// Binary returns the shardproxy binary. It is built once for each process, with
// the race detector when this program has it.
func Binary(t T) string {
	t.Helper()
	built.Lock()
	defer built.Unlock()
	if path := cmp.Or(os.Getenv(BinaryVariable), built.path); path != "" {
		return path
	}
	path := filepath.Join(TempDir(sharedBy(t)), "shardproxy")
	args := []string{"build", "-buildvcs=false", "-o", path}
	if raceDetector {
		args = append(args, "-race")
	}
	output, err := exec.Command("go", append(args, "github.com/shardproxy/shardproxy/cmd/shardproxy")...).CombinedOutput()
	if err != nil {
		t.Fatalf("build shardproxy: %v\n%s", err, output)
	}
	built.path = path
	return path
}

// shardproxy prepares a run of the binary that no setting of the user's reaches.
func shardproxy(t T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(Binary(t), args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "SHARDPROXY_") })
	// The race detector otherwise sleeps for a second at exit.
	cmd.Env = append(append(cmd.Env, "GORACE=atexit_sleep_ms=0"), env...)
	return cmd
}

var crashReport = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )(.*\n){1,100}`)

func checkNoCrash(t T, who, output string) {
	t.Helper()
	if report := crashReport.FindString(output); report != "" {
		t.Errorf("%s raced or crashed:\n%s", who, report)
	}
}

// Command is a shardproxy command that runs in the background. Log has its
// standard output and error together.
type Command struct {
	*Process
	logFile
}

// commandEnv keeps a command from looking for the management API on a port that
// the test does not own. A variable would beat a file's URL, but not a flag's.
func commandEnv(args []string) []string {
	env := []string{"SHARDPROXY_HEARTBEAT=" + PatientHeartbeat}
	if i := slices.Index(args, "--config"); i >= 0 && i+1 < len(args) {
		if file, _ := os.ReadFile(args[i+1]); managementKey.Match(file) {
			return env
		}
	}
	return append(env, "SHARDPROXY_MANAGEMENT=off")
}

var managementKey = regexp.MustCompile(`(?m)^management:`)

// StartCommand starts shardproxy with these arguments.
func StartCommand(t T, args ...string) *Command {
	t.Helper()
	c := &Command{logFile: logFile(filepath.Join(TempDir(t), "log"))}
	c.Process = c.start(t, shardproxy(t, commandEnv(args), args...))
	t.Cleanup(func() {
		c.Kill()
		checkNoCrash(t, "shardproxy", c.Log())
	})
	return c
}

// Result is what a command left behind.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// TryCLI runs shardproxy to its end, whatever the exit code.
func TryCLI(t T, args ...string) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := shardproxy(t, commandEnv(args), args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	process := startProcess(t, cmd)
	ended := process.endsWithin(Patience)
	process.Kill()
	if !ended {
		t.Fatalf("shardproxy %s still ran after %s:\n%s%s", args[0], Patience, &stdout, &stderr)
	}
	checkNoCrash(t, "shardproxy", stderr.String())
	return Result{stdout.String(), stderr.String(), process.Wait(t)}
}

// CLI runs shardproxy, fails unless it exits 0, and returns its standard output.
func CLI(t T, args ...string) string {
	t.Helper()
	result := TryCLI(t, args...)
	if result.Code != 0 {
		t.Fatalf("shardproxy %s exited with %d:\n%s%s", args[0], result.Code, result.Stdout, result.Stderr)
	}
	return result.Stdout
}
