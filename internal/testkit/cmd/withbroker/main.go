// Command withbroker runs a command with one RabbitMQ and one build of the sidecar for all its tests to share.
package main

import (
	"os"
	"os/exec"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func main() { os.Exit(rig.Run(run)) }

func run(t rig.T) {
	if len(os.Args) < 2 {
		t.Fatalf("usage: withbroker COMMAND [ARGUMENT...]")
	}
	broker := rig.Shared(t)
	t.Logf("RabbitMQ %s at %s", broker.Version(), broker.Address)
	cmd := exec.Command(os.Args[1], os.Args[2:]...)
	cmd.Env = append(os.Environ(), broker.Environment()...)
	cmd.Env = append(cmd.Env, rig.BinaryVariable+"="+rig.Binary(t))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	process := rig.StartProcess(t, cmd)
	<-process.Done()
	if code := process.Wait(t); code != 0 {
		t.Fatalf("%s exited with %d", os.Args[1], code)
	}
}
