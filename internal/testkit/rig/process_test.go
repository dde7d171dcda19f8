package rig_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestChildrenDieWithAKilledParent(t *testing.T) {
	const role = "RIG_TEST_PARENT"
	if os.Getenv(role) != "" {
		child := exec.Command("sleep", "120")
		child.Stdout = os.Stdout
		process := rig.StartProcess(t, child)
		fmt.Println("started")
		<-process.Done()
		return
	}
	// The pipe ends only when both the parent and its child have.
	output, input, err := os.Pipe()
	rig.Check(t, "pipe", err)
	defer output.Close()
	rig.Check(t, "deadline", output.SetReadDeadline(time.Now().Add(rig.Patience)))
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stdout = append(os.Environ(), role+"=yes"), input
	parent := rig.StartProcess(t, cmd)
	rig.Check(t, "close", input.Close())
	if line, err := bufio.NewReader(output).ReadString('\n'); line != "started\n" {
		t.Fatalf("the parent said %q: %v", line, err)
	}
	parent.Signal(os.Kill)
	_, err = io.ReadAll(output)
	rig.Check(t, "the child outlived its parent", err)
}

func TestReservedPortsAreNotGivenTwice(t *testing.T) {
	// Unreserved, 300 random ports would repeat all but surely.
	seen := map[int]bool{}
	for range 300 {
		port := rig.FreePort(t)
		if seen[port] {
			t.Fatalf("port %d was given twice", port)
		}
		seen[port] = true
	}
}
