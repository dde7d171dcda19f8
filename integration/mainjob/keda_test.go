package mainjob_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"
	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func kedaTrigger(t *testing.T, file string) map[string]string {
	manifest, err := os.Open("../../deploy/k8s/keda/" + file)
	rig.Check(t, "open the manifest", err)
	defer manifest.Close()
	for documents := yaml.NewDecoder(manifest); ; {
		var object struct {
			Spec struct {
				Triggers []struct{ Metadata map[string]string }
			}
		}
		rig.Check(t, "find the trigger", documents.Decode(&object))
		if len(object.Spec.Triggers) > 0 {
			return object.Spec.Triggers[0].Metadata
		}
	}
}

// kedaScaler makes the calls that KEDA's pkg/scalers/rabbitmq_scaler.go makes for a trigger, as of its commit 8b4f083.
// Over AMQP that is a passive declare on one lasting channel. Over HTTP it is one page of the queues that match.
func kedaScaler(t *testing.T, trigger map[string]string, vhost *rig.VHost, user rig.User, counter *rig.Sidecar) func() int {
	if trigger["mode"] != "QueueLength" || trigger["protocol"] == "http" && (trigger["useRegex"] != "true" || trigger["operation"] != "sum") {
		t.Fatalf("KEDA makes other calls for %v", trigger)
	}
	if trigger["protocol"] == "amqp" {
		channel := rig.Channel(t, rig.Dial(t, counter.URLAs(user)))
		return func() int {
			shown, err := channel.QueueDeclarePassive(trigger["queueName"], false, false, false, false, amqp.Table{})
			rig.Check(t, "declare passively", err)
			return shown.Messages
		}
	}
	address := fmt.Sprintf("%s/api/queues/%s?page=1&use_regex=true&pagination=false&name=%s&page_size=%s",
		vhost.Management.Endpoint, url.QueryEscape(vhost.Name), url.QueryEscape(trigger["queueName"]), trigger["pageSize"])
	return func() (sum int) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address, nil)
		rig.Check(t, "make the request", err)
		request.SetBasicAuth(user.Name, user.Password)
		response, err := http.DefaultClient.Do(request)
		rig.Check(t, "list the queues", err)
		defer response.Body.Close()
		var page struct {
			Items []rabbithole.QueueInfo
			Pages int `json:"page_count"`
		}
		rig.Check(t, "read the list", json.NewDecoder(response.Body).Decode(&page))
		if response.StatusCode != http.StatusOK || page.Pages > 1 {
			t.Fatalf("%s, with %d pages", response.Status, page.Pages)
		}
		for _, queue := range page.Items {
			sum += queue.Messages
			if trigger["excludeUnacknowledged"] == "true" {
				sum -= queue.MessagesUnacknowledged
			}
		}
		return sum
	}
}

func publishOrders(t *testing.T, connection *amqp.Connection, exchange, key string, count int) {
	t.Helper()
	channel := rig.Channel(t, connection)
	rig.Check(t, "confirm", channel.Confirm(false))
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, count))
	for i := range count {
		rig.Check(t, "publish", channel.PublishWithContext(t.Context(), exchange, key, false, false, amqp.Publishing{
			Headers: amqp.Table{"order-id": int32(i / 3)}, MessageId: fmt.Sprint(i), Body: []byte(`{"state":"paid"}`),
		}))
	}
	for range count {
		if !rig.Receive(t, confirms).Ack {
			t.Fatal("a publish was nacked")
		}
	}
}

func TestKEDASeesTheBacklogWithNoWorker(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	for backend, file := range map[string]string{"classic": "queues.yaml", "quorum": "queues.yaml", "stream": "streams.yaml"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			vhost := rig.Shared(t).NewVHost(t)
			options := rig.SidecarOptions{Policies: `- {queue: orders, key: "header:order-id", shards: 3, backend: ` + backend + `}`}
			worker, direct := rig.StartSidecar(t, vhost, options), vhost.Dial(t)
			app := worker.Dial(t)
			rig.DeclareQueue(t, app, "orders", nil)
			publishOrders(t, app, "", "orders", 300)
			rig.Check(t, "close", app.Close())
			worker.Stop(t)
			// With no sidecar left, these stay in the inlet.
			publishOrders(t, direct, "", "orders", 200)
			for _, other := range []string{"orders.dlq", "Orders", "shardproxy.q.orders.eu.0abcdefg-0", layout.ParkingQueue("orders")} {
				rig.DeclareQueue(t, direct, other, nil)
				publishOrders(t, direct, "", other, 1)
			}

			trigger, held := kedaTrigger(t, file), 0
			var counter *rig.Sidecar
			user := vhost.NewUser(t, "", "", "")
			if trigger["protocol"] == "amqp" {
				counter, held = rig.StartSidecar(t, vhost, options), 1
				vhost.Grant(t, user, "^orders$", "", "")
			}
			backlog := kedaScaler(t, trigger, vhost, user, counter)
			rig.Eventually(t, "the scaler sees 500", func() bool { return backlog() == 500 })
			if counter == nil && !rig.Long() {
				// Each further step waits about five seconds for the broker's statistics.
				return
			}

			channel := rig.Channel(t, rig.StartSidecar(t, vhost, options).Dial(t))
			rig.Check(t, "qos", channel.Qos(1, 0, false))
			deliveries, err := channel.Consume("orders", "", false, false, false, false, nil)
			rig.Check(t, "consume", err)
			left := 500
			for _, batch := range []int{100, 400} {
				left -= batch
				for range batch {
					rig.Check(t, "ack", rig.Receive(t, deliveries).Ack(false))
				}
				// What the sidecar has read ahead still counts.
				rig.Eventually(t, fmt.Sprint("the scaler sees ", left), func() bool { return backlog() == max(0, left-held) })
			}
		})
	}
}
