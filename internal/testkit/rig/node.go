package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// bootPatience allows for three nodes on two busy cores.
const bootPatience = 3 * time.Minute

// Node is a private broker, which a test may stop, freeze and alarm.
type Node struct {
	*Broker
	logFile
	// Name is the Erlang node name.
	Name string

	// These are set with Options.TLS.
	Authority        *Authority
	TLSAddress       string
	TLSManagementURL string
	TLSStreamPort    int

	host      host
	dir       string
	env       []string
	listeners []listener
	process   *Process
	boots     int
}

func (n *Node) path(name string) string { return filepath.Join(n.dir, name) }

// DataDir is the folder that a backup of the node copies.
func (n *Node) DataDir() string { return n.path("data") }

// Start boots a stopped or killed node again, with its data and ports.
func (n *Node) Start(t T) {
	t.Helper()
	n.launch(t)
	n.awaitBoot(t)
}

// Start boots all nodes that are down at once, as they may wait for each other.
func (c *Cluster) Start(t T) {
	t.Helper()
	for _, node := range c.Nodes {
		if node.process.Exited() {
			node.launch(t)
		}
	}
	for _, node := range c.Nodes {
		node.awaitBoot(t)
	}
}

const bootMessage = "Server startup complete"

func (n *Node) launch(t T) {
	t.Helper()
	n.boots = strings.Count(n.Log(), bootMessage)
	n.process = n.start(t, n.host.command(n.env, "rabbitmq-server"))
}

func (n *Node) awaitBoot(t T) {
	t.Helper()
	Within(t, bootPatience, n.Name+" boots", func() bool {
		if n.process.Exited() {
			t.Fatalf("%s ended while booting:\n%s", n.Name, n.tail())
		}
		return Listening(n.Address) && strings.Count(n.Log(), bootMessage) > n.boots
	})
	if n.Management == nil {
		Eventually(t, "the management API answers", func() bool { return n.attach() == nil })
	}
}

func (n *Node) finish(t T) {
	n.process.Kill()
	if t.Failed() {
		t.Logf("end of the log of %s:\n%s", n.Name, n.tail())
	}
}

// Pid is the broker's process id, as its host sees it.
func (n *Node) Pid(t T) int {
	t.Helper()
	text, err := os.ReadFile(n.path("pid"))
	Check(t, "read the pid of "+n.Name, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	Check(t, "read the pid of "+n.Name, err)
	return pid
}

func (n *Node) signal(t T, name string) {
	t.Helper()
	if n.process.Exited() {
		t.Fatalf("%s does not run", n.Name)
	}
	n.Tool(t, "sh", "-c", `kill -s "$0" "$1"`, name, strconv.Itoa(n.Pid(t)))
}

// Stop shuts the node down cleanly.
func (n *Node) Stop(t T) {
	t.Helper()
	n.signal(t, "TERM")
	n.process.Wait(t)
}

// Kill ends the node with SIGKILL.
func (n *Node) Kill(t T) {
	t.Helper()
	n.signal(t, "KILL")
	n.process.Wait(t)
}

// Freeze suspends the node with SIGSTOP.
func (n *Node) Freeze(t T) {
	t.Helper()
	n.signal(t, "STOP")
	// Deleting a vhost on a frozen node would hang the clean-up.
	frozen := n.process
	t.Cleanup(func() {
		if !frozen.Exited() {
			n.Thaw(t)
		}
	})
}

// Thaw lets a frozen node go on.
func (n *Node) Thaw(t T) {
	t.Helper()
	n.signal(t, "CONT")
}

// CPU is the processor time used since the last boot. It needs Linux.
func (n *Node) CPU(t T) time.Duration {
	t.Helper()
	// Read on the node's host, because a container has process ids of its own.
	const tick = 10 * time.Millisecond
	ticks := n.Tool(t, "cut", "-d", " ", "-f", "14,15", "/proc/"+strconv.Itoa(n.Pid(t))+"/stat")
	var user, system time.Duration
	_, err := fmt.Sscan(ticks, &user, &system)
	Check(t, "read processor time", err)
	return (user + system) * tick
}

// Tool runs a program, such as rabbitmq-plugins, aimed at this node.
func (n *Node) Tool(t T, args ...string) string {
	t.Helper()
	output, err := n.host.command(n.env, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

// Ctl runs rabbitmqctl.
func (n *Node) Ctl(t T, args ...string) string {
	t.Helper()
	return n.Tool(t, append([]string{"rabbitmqctl", "--quiet"}, args...)...)
}

// MemoryAlarm raises or clears a memory alarm, and waits until it has effect.
func (n *Node) MemoryAlarm(t T, raised bool) {
	t.Helper()
	n.alarm(t, raised, "set_vm_memory_high_watermark", "0.000001", "0.6")
}

// DiskAlarm raises or clears a disk alarm, and waits until it has effect.
func (n *Node) DiskAlarm(t T, raised bool) {
	t.Helper()
	n.alarm(t, raised, "set_disk_free_limit", "1000000GB", "50MB")
}

func (n *Node) alarm(t T, raised bool, command, tight, usual string) {
	t.Helper()
	limit := usual
	if raised {
		limit = tight
	}
	n.Ctl(t, command, limit)
	Eventually(t, "the alarm changes", func() bool {
		health, err := n.Management.HealthCheckLocalAlarms()
		return err == nil && health.Ok() != raised
	})
}

// Maintenance puts the node into maintenance mode, or takes it out.
func (n *Node) Maintenance(t T, on bool) {
	t.Helper()
	command := "revive"
	if on {
		command = "drain"
	}
	n.Tool(t, "rabbitmq-upgrade", command)
}
