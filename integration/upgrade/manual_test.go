package upgrade_test

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

// blocks returns the text of a page's examples in one language.
func blocks(t *testing.T, page, language string) (text string) {
	manual, err := os.ReadFile("../../docs/" + page)
	rig.Check(t, "read the manual", err)
	for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllSubmatch(manual, -1) {
		text += string(block[1])
	}
	return text
}

// operator follows a page of the manual in a shell, with the configuration that adopting.md shows.
type operator struct {
	*testing.T
	traffic.History
	dir      string
	commands []string
	vhost    *rig.VHost
	// admin is the address of the last sidecar that was started.
	admin string
}

func newOperator(t *testing.T, vhost *rig.VHost) *operator {
	o := &operator{T: t, dir: t.TempDir(), vhost: vhost}
	admin := vhost.Broker.Admin
	for name, text := range map[string]string{
		"shardproxy.yaml": blocks(t, "adopting.md", "yaml"),
		".netrc":          fmt.Sprintf("default login %s password %s\n", admin.Name, admin.Password),
	} {
		rig.Check(t, "write "+name, os.WriteFile(filepath.Join(o.dir, name), []byte(text), 0o600))
	}
	rig.Check(t, "install the binary", os.Symlink(rig.Binary(t), filepath.Join(o.dir, "shardproxy")))
	channel := rig.Channel(t, vhost.Dial(t))
	rig.Check(t, "declare", channel.ExchangeDeclare("events", "topic", true, false, false, false, nil))
	rig.DeclareQueue(t, vhost.Dial(t), "orders", amqp.Table{"x-queue-type": "quorum"})
	rig.Check(t, "bind", channel.QueueBind("orders", "#", "events", false, nil))
	return o
}

// follow fails the test unless it runs every command of the page.
func (o *operator) follow(page string) {
	o.commands = strings.Split(strings.TrimSpace(blocks(o.T, page, "sh")), "\n")
	o.Cleanup(func() {
		if len(o.commands) > 0 && !o.Failed() {
			o.Errorf("these were never run: %q", o.commands)
		}
	})
}

func (o *operator) next(start string) (line string) {
	o.Helper()
	if len(o.commands) == 0 || !strings.HasPrefix(o.commands[0], start) {
		o.Fatalf("want %q next, and the page has %q", start, o.commands)
	}
	line, o.commands = o.commands[0], o.commands[1:]
	return line
}

// run gives a command the test's broker in variables, which beat the page's file.
func (o *operator) run(line string) string {
	o.Helper()
	output, err := os.Create(filepath.Join(o.dir, "output"))
	rig.Check(o, "make a file", err)
	defer output.Close()
	api := o.vhost.Broker.ManagementURL
	cmd := exec.Command("sh", "-c", line)
	cmd.Dir, cmd.Stdout, cmd.Stderr = o.dir, output, output
	cmd.Env = []string{
		"HOME=" + o.dir, "PATH=" + o.dir + ":" + os.Getenv("PATH"), "API=" + api + "/api", "VHOST=" + url.PathEscape(o.vhost.Name),
		"SHARDPROXY_BROKER=" + o.vhost.URL(), "SHARDPROXY_MANAGEMENT=" + api, "SHARDPROXY_ADMIN=" + o.admin,
		fmt.Sprint("SHARDPROXY_STREAM_PORT=", o.vhost.StreamPort()), "SHARDPROXY_HEARTBEAT=" + rig.PatientHeartbeat,
	}
	code := rig.StartProcess(o, cmd).Wait(o)
	text, _ := os.ReadFile(output.Name())
	if code != 0 {
		o.Fatalf("%s exited with %d:\n%s", line, code, text)
	}
	return string(text)
}

func (o *operator) expect(start, want string) {
	o.Helper()
	if output := o.run(o.next(start)); !strings.Contains(output, want) {
		o.Fatalf("%s does not say %q:\n%s", start, want, output)
	}
}

// startSidecar takes the page's policies. The rig runs the same command, with addresses of its own.
func (o *operator) startSidecar(binary string) *rig.Sidecar {
	_, policies, _ := strings.Cut(blocks(o.T, "adopting.md", "yaml"), "policies:\n")
	if binary != "" {
		policies = strings.Replace(policies, ", from: [events]", "", 1)
	}
	sidecar := rig.StartSidecar(o, o.vhost, rig.SidecarOptions{Policies: policies, Binary: binary, Settings: map[string]any{"gossip": rig.FreeAddress(o)}})
	o.admin = sidecar.AdminAddress
	return sidecar
}

func (o *operator) publisher(connection *amqp.Connection) *traffic.Publisher {
	return o.NewPublisher(o, connection, traffic.PublisherOptions{
		Exchange: "events", Edit: func(m traffic.Message, p *amqp.Publishing) { p.Headers = amqp.Table{"order-id": m.Key} },
	})
}

func (o *operator) consumer(connection *amqp.Connection) *traffic.Consumer {
	return o.Consume(o, connection, traffic.ConsumerOptions{Queue: "orders"})
}

func (o *operator) awaitShards(sidecar *rig.Sidecar) {
	o.Helper()
	rig.Eventually(o, "the queue has its eight shards, and no change is under way", func() bool {
		return len(sidecar.Shards(o, "orders")) == 8 && !slices.ContainsFunc(sidecar.Status(o).Queues, func(q status.Queue) bool { return q.Change != nil })
	})
}

func (o *operator) awaitMore(consumer *traffic.Consumer) {
	o.Helper()
	before := consumer.Received()
	rig.Eventually(o, "the consumer gets more messages", func() bool { return consumer.Received() > before+20 })
}

func (o *operator) shards() (names []string) {
	queues, err := o.vhost.Management.ListQueuesWithParametersIn(o.vhost.Name, url.Values{"disable_stats": {"true"}})
	rig.Check(o, "list the queues", err)
	for _, queue := range queues {
		if strings.HasPrefix(queue.Name, routing.Stem("orders")) {
			names = append(names, queue.Name)
		}
	}
	return names
}

func TestAdoptingAndRollingBackByTheManual(t *testing.T) {
	t.Parallel()
	o := newOperator(t, rig.Shared(t).NewVHost(t))
	o.follow("adopting.md")
	direct := o.vhost.Dial(t)
	stopDirect, old := o.publisher(direct).Start(t, 400), o.consumer(direct)
	o.expect("shardproxy advise", "header:order-id")
	o.expect("shardproxy doctor", "Faults: 0.")

	o.next("shardproxy run --config shardproxy.yaml")
	sidecar := o.startSidecar("")
	app := sidecar.Dial(t)
	moved := o.consumer(app)
	o.awaitMore(moved)
	show := o.next("shardproxy status")
	rig.Eventually(t, "the status shows the other consumer", func() bool { return strings.Contains(o.run(show), "direct-consumers") })
	old.Stop(t)
	o.awaitShards(sidecar)
	stopMoved := o.publisher(app).Start(t, 100)
	o.awaitMore(moved)

	back := o.consumer(direct)
	o.awaitMore(back)
	rig.Eventually(t, "the queue is an ordinary one", func() bool { return len(sidecar.Shards(t, "orders")) == 1 })
	back.Stop(t)
	o.awaitShards(sidecar)

	o.expect("shardproxy unshard", "orders")
	o.expect("shardproxy unshard", "Done")
	back = o.consumer(direct)
	rig.Check(t, "publish", stopMoved())
	moved.Stop(t)
	rig.Check(t, "close", app.Close())
	sidecar.Stop(t)

	o.awaitMore(back)
	rig.Check(t, "publish", stopDirect())
	o.AwaitAll(t)
	// The page promises no order while consumers share the ordinary queue. And one with no
	// sidecar can lose its last acks when it closes, which sidecars cannot know of.
	o.Check(t, traffic.Order, traffic.OneHolder, traffic.Flagged)
	rig.Eventually(t, "no shard is left", func() bool { return len(o.shards()) == 0 })
}

func TestBackupRestoreAndUpgradeByTheManual(t *testing.T) {
	t.Parallel()
	for _, program := range []string{"curl", "jq"} {
		if _, err := exec.LookPath(program); err != nil {
			rig.Missing(t, program)
		}
	}
	// Only a long run can afford to upgrade from the release. Others replace the present tree with itself.
	release := ""
	if rig.Long() {
		release = buildRelease(t)
	}
	o := newOperator(t, rig.Shared(t).NewVHost(t))
	o.follow("backup.md")
	first := o.startSidecar("")
	rig.DeclareQueue(t, first.Dial(t), "orders", amqp.Table{"x-queue-type": "quorum"})
	o.awaitShards(first)
	o.expect("shardproxy doctor", "Faults: 0.")
	o.expect("curl", "")
	first.Kill()

	o.vhost = rig.Shared(t).NewVHost(t)
	o.expect("jq", "")
	restore := o.next("curl")
	o.run(restore)
	if left := o.shards(); len(left) > 0 {
		t.Errorf("the old shards came back: %q", left)
	}
	o.next("shardproxy run --config shardproxy.yaml")
	stop := o.publisher(o.vhost.Dial(t)).Start(t, 200)
	type pod struct {
		*rig.Sidecar
		app      *amqp.Connection
		consumer *traffic.Consumer
	}
	start := func(binary string) (p pod) {
		p.Sidecar = o.startSidecar(binary)
		p.app = p.Dial(t)
		p.consumer = o.consumer(p.app)
		o.awaitMore(p.consumer)
		return p
	}
	pods := []pod{start(release), start(release)}

	o.expect("shardproxy doctor", "Faults: 0.")
	for i, p := range pods {
		p.consumer.Stop(t)
		rig.Check(t, "close", p.app.Close())
		p.Stop(t)
		pods[i] = start("")
	}
	o.expect("shardproxy status", "VERSION")
	o.awaitShards(pods[0].Sidecar)
	rig.Check(t, "publish", stop())
	o.AwaitAll(t)
	o.Check(t)

	// The page says that importing everything works too.
	o.vhost = rig.Shared(t).NewVHost(t)
	o.run(strings.Replace(restore, "restore.json", "definitions.json", 1))
	o.publisher(o.vhost.Dial(t)).Publish(t, 200)
	o.awaitShards(start("").Sidecar)
	o.AwaitAll(t)
	o.Check(t)
}

func TestRestoringTheBrokersDisks(t *testing.T) {
	rig.OnlyLong(t, "boots a broker three times")
	t.Parallel()
	node := rig.StartNode(t, rig.Options{})
	o := newOperator(t, node.NewVHost(t))
	sidecar, backup := o.startSidecar(""), filepath.Join(t.TempDir(), "data")
	app := sidecar.Dial(t)
	rig.DeclareQueue(t, app, "orders", amqp.Table{"x-queue-type": "quorum"})
	o.awaitShards(sidecar)
	o.publisher(app).Publish(t, 500)
	node.Stop(t)
	rig.Check(t, "copy the disk", os.CopyFS(backup, os.DirFS(node.DataDir())))

	node.Start(t)
	rig.Eventually(t, "the queue is deleted", func() bool {
		connection, err := amqp.Dial(sidecar.URL())
		if err != nil {
			return false
		}
		defer connection.Close()
		_, err = rig.Channel(t, connection).QueueDelete("orders", false, false, false)
		return err == nil
	})
	sidecar.Stop(t)
	node.Stop(t)
	rig.Check(t, "empty the disk", os.RemoveAll(node.DataDir()))
	rig.Check(t, "restore the disk", os.CopyFS(node.DataDir(), os.DirFS(backup)))
	node.Start(t)
	o.consumer(o.startSidecar("").Dial(t))
	o.AwaitAll(t)
	o.Check(t)
}
