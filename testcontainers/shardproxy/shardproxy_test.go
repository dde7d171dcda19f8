package shardproxy_test

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/exec"

	"github.com/shardproxy/shardproxy/testcontainers/shardproxy"
)

const (
	patience = 90 * time.Second
	tick     = 50 * time.Millisecond
	shards   = 6
)

var backends = []string{"classic", "quorum", "stream"}

func image(t *testing.T) string {
	name := os.Getenv("TEST_SHARDPROXY_IMAGE")
	if name == "" {
		t.Skip("this needs Docker and the image that TEST_SHARDPROXY_IMAGE names: run make test-containers")
	}
	return name
}

func ask(t *testing.T, address func(context.Context) (string, error)) string {
	t.Helper()
	text, err := address(t.Context())
	require.NoError(t, err)
	return text
}

func getJSON(t require.TestingT, address string, into any) {
	response, err := (&http.Client{Timeout: patience}).Get(address)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusOK, response.StatusCode)
	require.NoError(t, json.NewDecoder(response.Body).Decode(into))
}

// awaitHolders waits until so many sidecars read the shards of every queue,
// and each shard has had messages.
func awaitHolders(t *testing.T, sidecar *shardproxy.Sidecar, want int) {
	t.Helper()
	admin := ask(t, sidecar.AdminURL)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		var status struct {
			Queues []struct {
				Name        string
				Generations []struct {
					Backend string
					Shards  []struct {
						Holder    string
						Published int
					}
				}
			}
		}
		getJSON(t, admin+"/status.json", &status)
		require.Len(t, status.Queues, len(backends))
		for _, queue := range status.Queues {
			require.NotEmpty(t, queue.Generations)
			newest := queue.Generations[len(queue.Generations)-1]
			require.Equal(t, queue.Name, newest.Backend)
			require.Len(t, newest.Shards, shards)
			holders := map[string]bool{}
			for _, shard := range newest.Shards {
				require.NotEmpty(t, shard.Holder, queue.Name)
				require.Positive(t, shard.Published, queue.Name)
				holders[shard.Holder] = true
			}
			require.Len(t, holders, want, queue.Name)
		}
	}, patience, tick)
}

func TestPoolShardsTrafficAndOutlivesItsSidecars(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	pool, err := shardproxy.Run(ctx, image(t), shardproxy.WithSidecars(3),
		shardproxy.WithPolicy("{queue: ^classic$, key: 'header:key', shards: 6}"),
		shardproxy.WithPolicy("{queue: ^quorum$, key: 'header:key', shards: 6, backend: quorum}"),
		shardproxy.WithPolicy("queue: ^stream$\nkey: header:key\nshards: 6\nbackend: stream"))
	testcontainers.CleanupContainer(t, pool)
	require.NoError(t, err)

	apps := newTraffic(t, ask(t, pool.AmqpURL))
	for _, sidecar := range pool.Sidecars {
		apps.consume(t, ask(t, sidecar.AmqpURL))
	}
	stopPublishing := apps.publish(t)
	awaitHolders(t, pool.Sidecar, 3)

	t.Log("stopping a sidecar")
	require.NoError(t, pool.Sidecars[2].Stop(ctx, nil))
	state, err := pool.Sidecars[2].State(ctx)
	require.NoError(t, err)
	require.Zero(t, state.ExitCode, "SIGTERM must end it before Docker's SIGKILL")
	awaitHolders(t, pool.Sidecar, 2)
	apps.awaitConfirmed(t)
	require.Zero(t, apps.repeats(), "a clean stop repeats nothing")

	t.Log("killing a sidecar")
	require.NoError(t, pool.Sidecars[1].Stop(ctx, new(time.Duration(0))))
	awaitHolders(t, pool.Sidecar, 1)
	apps.awaitConfirmed(t)

	t.Log("starting a sidecar again")
	require.NoError(t, pool.Sidecars[2].Start(ctx))
	apps.consume(t, ask(t, pool.Sidecars[2].AmqpURL))
	awaitHolders(t, pool.Sidecars[2], 2)
	stopPublishing()
	apps.awaitConfirmed(t)
	apps.check(t)

	t.Run("the broker is reachable", func(t *testing.T) { checkBroker(t, pool.Broker) })
	t.Run("keys need the login", func(t *testing.T) { checkKeys(t, pool.Sidecar) })
	t.Run("the image", func(t *testing.T) { checkImage(t, pool.Sidecar) })
}

func checkKeys(t *testing.T, sidecar *shardproxy.Sidecar) {
	withLogin := ask(t, sidecar.AdminURL)
	without, err := url.Parse(withLogin)
	require.NoError(t, err)
	without.User = nil
	for address, want := range map[string]string{withLogin: `^\d+$`, without.String(): `^\(hidden\)$`} {
		var status struct {
			Queues []struct {
				HotKeys []struct{ Key string } `json:"hot_keys"`
			}
		}
		getJSON(t, address+"/status.json", &status)
		require.NotEmpty(t, status.Queues[0].HotKeys)
		require.Regexp(t, want, status.Queues[0].HotKeys[0].Key)
	}
}

func checkBroker(t *testing.T, broker *shardproxy.Broker) {
	dial(t, ask(t, broker.AmqpURL))
	management := ask(t, broker.ManagementURL)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		var queues []struct{ Type string }
		getJSON(t, management+"/api/queues", &queues)
		types := map[string]int{}
		for _, queue := range queues {
			types[queue.Type]++
		}
		for _, backend := range backends {
			assert.GreaterOrEqual(t, types[backend], shards, backend)
		}
	}, patience, tick)

	streams, err := url.Parse(ask(t, broker.StreamURL))
	require.NoError(t, err)
	connection, err := net.Dial("tcp", streams.Host)
	require.NoError(t, err)
	defer connection.Close()
	require.NoError(t, connection.SetDeadline(time.Now().Add(patience)))
	const peerProperties = "\x00\x00\x00\x0c\x00\x11\x00\x01\x00\x00\x00\x01\x00\x00\x00\x00"
	_, err = io.WriteString(connection, peerProperties)
	require.NoError(t, err)
	var reply [6]byte
	_, err = io.ReadFull(connection, reply[:])
	require.NoError(t, err)
	require.Equal(t, "\x80\x11", string(reply[4:]))
}

func checkImage(t *testing.T, sidecar *shardproxy.Sidecar) {
	details, err := sidecar.Inspect(t.Context())
	require.NoError(t, err)
	require.Equal(t, "65532:65532", details.Config.User)

	bundle, err := sidecar.CopyFileFromContainer(t.Context(), "/etc/ssl/certs/ca-certificates.crt")
	require.NoError(t, err)
	defer bundle.Close()
	authorities, err := io.ReadAll(bundle)
	require.NoError(t, err)
	require.True(t, x509.NewCertPool().AppendCertsFromPEM(authorities))

	code, output, err := sidecar.Exec(t.Context(), []string{"shardproxy", "status"}, exec.Multiplexed())
	require.NoError(t, err)
	text, err := io.ReadAll(output)
	require.NoError(t, err)
	require.Zero(t, code, string(text))
	require.Contains(t, string(text), "quorum")
	require.NotContains(t, string(text), "hidden")
}

func TestMistakeInTheConfigIsNamedAndLeavesNothing(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	// The sidecar never gets as far as the broker, so that need not boot.
	pool, err := shardproxy.Run(ctx, image(t), shardproxy.WithConfigFile("testdata/misspelt.yaml"),
		shardproxy.WithBrokerOptions(testcontainers.WithNoStart()))
	testcontainers.CleanupContainer(t, pool)
	require.ErrorContains(t, err, "shrads")

	require.NoError(t, pool.Terminate(ctx))
	for _, container := range []testcontainers.Container{pool.Sidecar, pool.Broker} {
		_, err := container.Inspect(ctx)
		require.ErrorContains(t, err, "No such container")
	}
	require.ErrorContains(t, pool.Network.Remove(ctx), "not found")
}

func TestMissingBrokerImage(t *testing.T) {
	t.Parallel()
	// Capitals make a name that is refused without asking a registry.
	pool, err := shardproxy.Run(t.Context(), image(t), shardproxy.WithBrokerImage("NoImage"))
	testcontainers.CleanupContainer(t, pool)
	require.ErrorContains(t, err, "run rabbitmq")
}

func TestEmptyPoolIsRefused(t *testing.T) {
	pool, err := shardproxy.Run(t.Context(), "unused", shardproxy.WithSidecars(0))
	testcontainers.CleanupContainer(t, pool)
	require.ErrorContains(t, err, "at least one sidecar")
}
