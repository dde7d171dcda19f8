package rig

import (
	"os/exec"
	"path/filepath"
	"strings"
)

// Release is the oldest commit from which a pool can be upgraded.
const Release = "e7c4f06"

// HasRelease reports whether git finds Release, which a shallow clone lacks.
func HasRelease() bool {
	return exec.Command("git", "cat-file", "-e", Release+"^{commit}").Run() == nil
}

// BuildRelease builds Release from the repository's history, and returns the binary.
func BuildRelease(t T) string {
	t.Helper()
	run := func(dir string, args ...string) string {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = dir
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", strings.Join(args, " "), err, output)
		}
		return strings.TrimSpace(string(output))
	}
	source := TempDir(t)
	archive, binary := filepath.Join(source, "source.tar"), filepath.Join(source, "release")
	run(run("", "git", "rev-parse", "--show-toplevel"), "git", "archive", "--output", archive, Release)
	run(source, "tar", "-xf", archive)
	run(source, "go", "build", "-buildvcs=false", "-trimpath", "-o", binary, "./cmd/shardproxy")
	return binary
}
