package shardproxytest_test

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"go.uber.org/goleak"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/shardproxytest"
)

func TestMain(m *testing.M) { rig.Main(m) }

func poolOf(t *testing.T, sidecar *shardproxytest.Sidecar) status.Pool {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(sidecar.AdminURL() + "/status.json")
	rig.Check(t, "ask for the status", err)
	defer response.Body.Close()
	var pool status.Pool
	rig.Check(t, "read the status", json.NewDecoder(response.Body).Decode(&pool))
	return pool
}

func holders(t *testing.T, sidecar *shardproxytest.Sidecar) int {
	names := map[string]bool{}
	for _, queue := range poolOf(t, sidecar).Queues {
		for _, shard := range queue.Generations[len(queue.Generations)-1].Shards {
			names[shard.Holder] = true
		}
	}
	delete(names, "")
	return len(names)
}

func TestPoolShardsAndLeavesNothingRunning(t *testing.T) {
	broker := rig.Shared(t)
	for _, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			before := goleak.IgnoreCurrent()
			t.Cleanup(func() {
				// Gossip's last timers take a few seconds to run out.
				for deadline := time.Now().Add(rig.Patience / 4); time.Now().Before(deadline) && goleak.Find(before) != nil; {
					continue
				}
				goleak.VerifyNone(t, before)
			})
			vhost := broker.NewNamedVHost(t, "/a b/"+rand.Text())
			flags := []string{"--queue", "orders", "--key", "header:key", "--shards", "4", "--backend", backend,
				"--stream-port", strconv.Itoa(vhost.StreamPort()), "--management", broker.ManagementURL, "--heartbeat", rig.PatientHeartbeat}
			staying, leaving := shardproxytest.Start(t, vhost.URL(), flags...), shardproxytest.Start(t, vhost.URL(), flags...)

			app := rig.Dial(t, staying.AmqpURL())
			rig.DeclareQueue(t, app, "orders", nil)
			var history traffic.History
			history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
			history.Consume(t, rig.Dial(t, leaving.AmqpURL()), traffic.ConsumerOptions{Queue: "orders"})
			stop := history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Start(t, 500)
			rig.Eventually(t, "both sidecars read", func() bool { return holders(t, staying) == 2 })
			leaving.Stop()
			history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 500)
			rig.Check(t, "publish", stop())
			history.AwaitAll(t)
			history.Check(t)
			history.CheckNoRepeats(t)
		})
	}
}

// This is the manual's example, on a host of the test's own.
func TestTheBrokersURLIsEnoughToReadAQueuesSettings(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	rig.DeclareQueue(t, vhost.Dial(t), "orders", amqp.Table{"x-queue-type": "quorum"})
	host := rig.NewRelayOnPort(t, 15672, strings.TrimPrefix(vhost.Broker.ManagementURL, "http://"))
	sidecar := shardproxytest.Start(t, vhost.URLAt(host.Beside(t, vhost.Broker.Address).Addr()),
		"--queue", "orders", "--key", "header:order-id", "--shards", "1", "--heartbeat", rig.PatientHeartbeat)
	_, err := rig.Channel(t, rig.Dial(t, sidecar.AmqpURL())).Consume("orders", "", false, false, false, false, nil)
	rig.Check(t, "consume", err)
	rig.Eventually(t, "the shards are quorum queues", func() bool {
		return slices.ContainsFunc(poolOf(t, sidecar).Queues, func(q status.Queue) bool { return q.Generations[len(q.Generations)-1].Backend == "quorum" })
	})
}

func TestFlagsBeatTheDefaults(t *testing.T) {
	address := rig.FreeAddress(t)
	sidecar := shardproxytest.Start(t, rig.Shared(t).NewVHost(t).URL(), "--management", "off", "--listen", address)
	if !strings.Contains(sidecar.AmqpURL(), "@"+address+"/") {
		t.Errorf("%s is not on %s", sidecar.AmqpURL(), address)
	}
	rig.Dial(t, sidecar.AmqpURL())
}

type logging struct {
	testing.TB
	log *bytes.Buffer
}

func (l logging) Output() io.Writer { return l.log }

// A line that is written after its test has ended makes the testing package panic.
func TestStopLeavesNothingToLogLater(t *testing.T) {
	recorder := logging{t, new(bytes.Buffer)}
	address := rig.FreeAddress(t)
	sidecar := shardproxytest.Start(recorder, rig.Shared(t).NewVHost(t).URL(), "--management", "off", "--listen", address, "--max-connections", "1")
	rig.Dial(t, sidecar.AmqpURL())
	for range 8 {
		socket, err := net.Dial("tcp", address)
		rig.Check(t, "connect", err)
		_, err = io.Copy(io.Discard, socket)
		rig.Check(t, "be refused", errors.Join(err, socket.Close()))
	}
	sidecar.Stop()
	if log := recorder.log.String(); !strings.Contains(log, "held_back=3") {
		t.Errorf("the refusals that were held back are still to come:\n%s", log)
	}
}

type failing struct {
	testing.TB
	message chan string
}

func (f failing) Fatalf(format string, args ...any) {
	f.message <- fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestMistakeFailsTheTest(t *testing.T) {
	recorder := failing{t, make(chan string, 1)}
	go func() {
		defer close(recorder.message)
		shardproxytest.Start(recorder, "amqp://"+rig.FreeAddress(t), "--shrads", "4")
	}()
	if message := <-recorder.message; !strings.Contains(message, "did you mean --shards") {
		t.Errorf("failed with %q", message)
	}
}
