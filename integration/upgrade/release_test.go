// Package upgrade_test rolls a pool from a release to the present tree, under traffic.
package upgrade_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// release is the oldest commit from which a pool can be upgraded.
const release = "e7c4f06"

// buildRelease takes the source from the repository's history.
func buildRelease(t *testing.T) string {
	rig.OnlyLong(t, "building a release takes minutes")
	if exec.Command("git", "cat-file", "-e", release+"^{commit}").Run() != nil {
		t.Skipf("git does not find commit %s here; a shallow clone needs git fetch --unshallow", release)
	}
	run := func(dir string, args ...string) {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = dir
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", strings.Join(args, " "), err, output)
		}
	}
	source := rig.TempDir(t)
	archive, binary := filepath.Join(source, "source.tar"), filepath.Join(source, "release")
	run("../..", "git", "archive", "--output", archive, release)
	run(source, "tar", "-xf", archive)
	run(source, "go", "build", "-buildvcs=false", "-trimpath", "-o", binary, "./cmd/shardproxy")
	return binary
}
