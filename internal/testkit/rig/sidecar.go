package rig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/status"
)

// PatientHeartbeat outlasts the stalls of a crowded machine, which a sidecar
// would rightly take for faults, and answer with repeats. A test of a freeze, a
// silent link or a disk alarm sets "heartbeat" to nil, for the product's own.
const PatientHeartbeat = "20s"

// SidecarOptions shape a sidecar.
type SidecarOptions struct {
	// Name defaults to a random one.
	Name string
	// Policies is the YAML list that goes under the key "policies".
	Policies string
	// Settings are top-level YAML keys. They replace the rig's, and a nil value
	// removes one. The rig sets name, listen, admin, broker, stream_port,
	// heartbeat (PatientHeartbeat), gossip (a free loopback port) and management.
	// A nil management is off, so that no test aims at a port that it does not
	// own. An empty one looks for the API, and goes with NewRelayOnPort.
	Settings map[string]any
	// Args follow "run --config FILE".
	Args []string
	// Env holds NAME=value entries.
	Env []string
	// Binary is another build of shardproxy to run, such as a release.
	Binary string
	// NoWait returns without waiting for /readyz.
	NoWait bool
}

// Sidecar is a "shardproxy run" process. A race report, a panic or a stall fails
// the test, and a test that fails prints the log and the goroutines.
type Sidecar struct {
	*Process
	logFile
	Name string
	// Address is where apps connect, and AdminAddress serves HTTP.
	Address, AdminAddress string
	ConfigFile            string

	vhost   *VHost
	options SidecarOptions
}

// StartSidecar starts a sidecar in front of vhost. It is killed when the test ends.
func StartSidecar(t T, vhost *VHost, options SidecarOptions) *Sidecar {
	t.Helper()
	settings := sidecarSettings(t, vhost, options)
	text, err := yaml.Marshal(settings)
	Check(t, "encode settings", err)
	dir := TempDir(t)
	s := &Sidecar{
		logFile:      logFile(filepath.Join(dir, "log")),
		ConfigFile:   writeFile(t, filepath.Join(dir, "shardproxy.yaml"), string(text)),
		Name:         fmt.Sprint(settings["name"]),
		Address:      fmt.Sprint(settings["listen"]),
		AdminAddress: fmt.Sprint(settings["admin"]),
		vhost:        vhost,
		options:      options,
	}
	s.launch(t)
	t.Cleanup(func() {
		// A test that waited in vain may have met a stall that /healthz cannot see.
		if t.Failed() && !s.Exited() {
			report, err := s.Get("/status.json")
			t.Logf("status of %s (%v):\n%s", s.Name, err, report)
			t.Logf("goroutines of %s:\n%s", s.Name, s.quit(s.Process))
		}
		s.Kill()
		checkNoCrash(t, s.Name, s.Log())
		if t.Failed() {
			t.Logf("end of the log of %s:\n%s", s.Name, s.tail())
		}
	})
	if !options.NoWait {
		s.AwaitReady(t)
	}
	return s
}

func sidecarSettings(t T, vhost *VHost, options SidecarOptions) map[string]any {
	t.Helper()
	settings := map[string]any{
		"name":        cmp.Or(options.Name, randomName("sidecar")),
		"listen":      FreeAddress(t),
		"admin":       FreeAddress(t),
		"broker":      []string{vhost.URL()},
		"stream_port": vhost.StreamPort(),
		"management":  vhost.Broker.ManagementURL,
		"heartbeat":   PatientHeartbeat,
		"gossip":      "127.0.0.1:0",
	}
	if options.Policies != "" {
		var policies yaml.Node
		Check(t, "read the policies", yaml.Unmarshal([]byte(options.Policies), &policies))
		settings["policies"] = policies.Content[0]
	}
	maps.Copy(settings, options.Settings)
	if settings["management"] == nil {
		settings["management"] = "off"
	}
	maps.DeleteFunc(settings, func(_ string, value any) bool { return value == nil })
	return settings
}

func (s *Sidecar) launch(t T) {
	t.Helper()
	args := append([]string{"run", "--config", s.ConfigFile}, s.options.Args...)
	cmd := shardproxy(t, s.options.Env, args...)
	cmd.Path = cmp.Or(s.options.Binary, cmd.Path)
	cmd.Args[0] = cmd.Path
	s.Process = s.start(t, cmd)
	if s.AdminAddress != "off" {
		s.watch(t, s.Process)
	}
}

// Restart kills the sidecar if it still runs, and starts it on the same addresses.
func (s *Sidecar) Restart(t T) {
	t.Helper()
	s.Kill()
	s.launch(t)
	if !s.options.NoWait {
		s.AwaitReady(t)
	}
}

// Switch has Restart run this binary from now on, or the present tree's for "", with these arguments.
func (s *Sidecar) Switch(binary string, args ...string) {
	s.options.Binary, s.options.Args = binary, args
}

// Stop sends SIGTERM and fails unless the sidecar exits 0. The sidecar waits for
// its apps to leave, up to its grace period.
func (s *Sidecar) Stop(t T) {
	t.Helper()
	s.Signal(syscall.SIGTERM)
	if code := s.Wait(t); code != 0 {
		t.Errorf("%s exited with %d after SIGTERM", s.Name, code)
	}
}

// Freeze suspends the sidecar with SIGSTOP, and returns once every thread has stopped.
func (s *Sidecar) Freeze() {
	s.Signal(syscall.SIGSTOP)
	for deadline := time.Now().Add(Patience); !s.Exited() && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if pid, _ := syscall.Wait4(s.Pid(), nil, syscall.WUNTRACED|syscall.WNOHANG, nil); pid > 0 {
			return
		}
	}
}

// Thaw lets a frozen sidecar go on.
func (s *Sidecar) Thaw() { s.Signal(syscall.SIGCONT) }

// URL reaches the vhost through the sidecar, as the administrator.
func (s *Sidecar) URL() string { return s.vhost.URLAt(s.Address) }

// URLAs is URL with another account.
func (s *Sidecar) URLAs(user User) string { return URL(s.Address, user, s.vhost.Name) }

// Dial connects an app until the test ends.
func (s *Sidecar) Dial(t T) *amqp.Connection {
	t.Helper()
	return Dial(t, s.URL())
}

// AdminURL is the root of the HTTP server, with no final slash.
func (s *Sidecar) AdminURL() string { return "http://" + s.AdminAddress }

var adminClient = http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: Patience}

// Get fetches an admin path such as "/metrics". Any answer but 200 is an error.
func (s *Sidecar) Get(path string) (string, error) {
	response, err := adminClient.Get(s.AdminURL() + path)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", path, response.Status)
	}
	return string(body), err
}

// Ready reports whether /readyz answers 200.
func (s *Sidecar) Ready() bool {
	_, err := s.Get("/readyz")
	return err == nil
}

// AwaitReady waits for Ready, and fails at once if the sidecar ends.
func (s *Sidecar) AwaitReady(t T) {
	t.Helper()
	Eventually(t, s.Name+" is ready", func() bool {
		if s.Exited() {
			t.Fatalf("%s exited with %d before it was ready", s.Name, s.Wait(t))
		}
		return s.Ready()
	})
}

// Status returns the pool as this sidecar sees it.
func (s *Sidecar) Status(t T) status.Pool {
	t.Helper()
	body, err := s.Get("/status.json")
	Check(t, "get the status of "+s.Name, err)
	var pool status.Pool
	Check(t, "decode the status of "+s.Name, json.Unmarshal([]byte(body), &pool))
	return pool
}

// BrokerConnections names those of the sidecar's own account, in any protocol. The broker's list lags a little.
func (s *Sidecar) BrokerConnections(t T) (roles []string) {
	t.Helper()
	connections, err := s.vhost.Management.ListVhostConnections(s.vhost.Name)
	Check(t, "list the connections", err)
	for _, connection := range connections {
		if role, ours := strings.CutPrefix(fmt.Sprint(connection.ClientProperties["connection_name"]), "shardproxy "+s.Name+" "); ours {
			roles = append(roles, role)
		}
	}
	return roles
}
