// Package clients_test runs ordinary programs, written with real client
// libraries, through a sidecar.
//
// Each program in testdata takes a role and a URL. To publish, it reads orders
// from its input and prints those that are safe. To consume, it prints each order
// before the ack.
package clients_test

import (
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// Debian's Python packages are for its own interpreter.
const debianPython = "/usr/bin/python3"

// need skips the test unless the command succeeds.
func need(t *testing.T, what string, command ...string) {
	t.Helper()
	if exec.Command(command[0], command[1:]...).Run() != nil {
		rig.Missing(t, what)
	}
}

func prepare(t *testing.T, command ...string) {
	t.Helper()
	output, err := exec.Command(command[0], command[1:]...).CombinedOutput()
	rig.Check(t, command[0]+": "+string(output), err)
}

func python(t *testing.T, module string) []string {
	need(t, "Python's "+module, debianPython, "-c", "import "+module)
	return []string{debianPython, "-B", "testdata/" + module + "_app.py"}
}

func java(t *testing.T, class string) []string {
	const jars = "/usr/share/java/amqp-client.jar:/usr/share/java/slf4j-api.jar:/usr/share/java/slf4j-nop.jar"
	need(t, "a JDK with librabbitmq-client-java", "javap", "-cp", jars, "com.rabbitmq.client.Channel")
	classes := t.TempDir()
	prepare(t, "javac", "-J-XX:TieredStopAtLevel=1", "-cp", jars, "-d", classes, "testdata/"+class+".java")
	return []string{"java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", jars + ":" + classes, class}
}

func bunny(t *testing.T) []string {
	need(t, "Ruby's bunny", "ruby", "-e", `require "bunny"`)
	return []string{"ruby", "testdata/bunny_app.rb"}
}

func php(t *testing.T) []string {
	need(t, "php-amqplib", "php", "-r", `require "PhpAmqpLib/autoload.php";`)
	return []string{"php", "-d", "display_errors=stderr", "testdata/php_app.php"}
}

// installPackages runs once, since programs that start together would install over each other.
var installPackages = sync.OnceValue(func() error {
	if exec.Command("npm", "ls", "--prefix", "testdata/node").Run() == nil {
		return nil
	}
	return exec.Command("npm", "ci", "--prefix", "testdata/node", "--ignore-scripts", "--no-audit", "--no-fund").Run()
})

func node(script string) func(*testing.T) []string {
	return func(t *testing.T) []string {
		if err := installPackages(); err != nil {
			rig.Missing(t, "what npm ci installs ("+err.Error()+")")
		}
		return []string{"node", "testdata/node/" + script}
	}
}

func golang(folder string) func(*testing.T) []string {
	return func(t *testing.T) []string {
		binary := filepath.Join(t.TempDir(), "app")
		prepare(t, "go", "build", "-C", "testdata/"+folder, "-buildvcs=false", "-o", binary)
		return []string{binary}
	}
}

// transcript is a file to which programs append whole lines.
type transcript struct{ *os.File }

func newTranscript(t *testing.T) transcript {
	file, err := os.OpenFile(filepath.Join(t.TempDir(), "lines"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	rig.Check(t, "make a file", err)
	t.Cleanup(func() { _ = file.Close() })
	return transcript{file}
}

func (s transcript) text() string {
	text, _ := os.ReadFile(s.Name())
	return string(text)
}

// program is a running client.
type program struct {
	*rig.Process
	input  io.WriteCloser
	errors transcript
}

func launch(t *testing.T, output transcript, command []string, args ...string) *program {
	t.Helper()
	cmd := exec.Command(command[0], slices.Concat(command[1:], args)...)
	// Unbuffered, Python writes a line and its end apart, and two programs' lines can join.
	cmd.Env = append(os.Environ(), "PYTHONUNBUFFERED=")
	p := &program{errors: newTranscript(t)}
	cmd.Stdout, cmd.Stderr = output.File, p.errors.File
	var err error
	p.input, err = cmd.StdinPipe()
	rig.Check(t, "make a pipe", err)
	p.Process = rig.StartProcess(t, cmd)
	t.Cleanup(func() {
		if text := p.errors.text(); t.Failed() {
			t.Logf("%s wrote:\n%s", cmd, text[max(0, len(text)-3000):])
		}
	})
	return p
}

// finish ends the program's input and expects it to leave cleanly.
func (p *program) finish(t *testing.T) {
	t.Helper()
	_ = p.input.Close()
	if code := p.Wait(t); code != 0 {
		t.Fatalf("the program exited with %d", code)
	}
}

// Clients choose an integer's wire type by its size.
var customers = []int64{7, 8, 300, 301, 70_000, 70_001, 5_000_000_000}

type order struct {
	Event    string `json:"event,omitempty"`
	Customer int64  `json:"customer"`
	Seq      int    `json:"seq"`
}

func customerOf(seq int) int64 { return customers[seq%len(customers)] }

func (p *program) feed(t *testing.T, from, to int) {
	t.Helper()
	for seq := from; seq < to; seq++ {
		rig.Check(t, "feed an order", json.NewEncoder(p.input).Encode(order{Customer: customerOf(seq), Seq: seq}))
	}
}

// firsts lists the orders with this event, without repeats.
func (s transcript) firsts(event string) []order {
	var orders []order
	for line := range strings.Lines(s.text()) {
		var o order
		if json.Unmarshal([]byte(line), &o) == nil && o.Event == event && !slices.Contains(orders, o) {
			orders = append(orders, o)
		}
	}
	return orders
}

func (s transcript) await(t *testing.T, event string, count int) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("%d of %d orders were printed", len(s.firsts(event)), count)
		}
	}()
	rig.Eventually(t, "orders "+event, func() bool { return len(s.firsts(event)) >= count })
}

// checkComplete wants each customer's orders below count, all of them and in order.
func (s transcript) checkComplete(t *testing.T, count int) {
	t.Helper()
	got, want := map[int64][]int{}, map[int64][]int{}
	for _, o := range s.firsts("") {
		got[o.Customer] = append(got[o.Customer], o.Seq)
	}
	for seq := range count {
		want[customerOf(seq)] = append(want[customerOf(seq)], seq)
	}
	for customer := range want {
		if !slices.Equal(got[customer], want[customer]) {
			t.Errorf("customer %d: got orders %v, want %v", customer, got[customer], want[customer])
		}
	}
}
