// Package management asks RabbitMQ's management API for what AMQP cannot tell.
// A sidecar reads only definitions, never the statistics, which lag by seconds.
package management

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	"golang.org/x/sync/singleflight"

	"github.com/shardproxy/shardproxy/internal/config"
)

const (
	requestTimeout = 10 * time.Second
	maxResponse    = 64 << 20
)

// Client is safe for concurrent use, and keeps no connection open.
type Client struct {
	cfg    *config.Config
	probes singleflight.Group
	// clusters maps a broker address to the cluster name that it last gave.
	clusters sync.Map

	mu    sync.Mutex
	found finding
}

// New returns nil when management is off. Go through IfReachable before a use.
func New(cfg *config.Config) *Client {
	if len(cfg.Management) == 0 {
		return nil
	}
	return &Client{cfg: cfg}
}

// transport gives rabbit-hole's requests a context, current TLS settings and a
// limit on the answer.
type transport struct {
	ctx context.Context
	cfg *config.Config
}

// unanswered marks a request that got no HTTP response.
type unanswered struct{ error }

func (u unanswered) Unwrap() error { return u.error }

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	// Go would carry the password to another port of the host, or from https to http.
	if redirect := request.Response; redirect != nil && origin(redirect.Request.URL) != origin(request.URL) {
		return nil, errors.New("a redirect to another server is not followed; set `management` to the API's own URL")
	}
	once := &http.Transport{DisableKeepAlives: true, TLSHandshakeTimeout: requestTimeout}
	if request.URL.Scheme == "https" {
		var err error
		once.TLSClientConfig, err = t.cfg.BrokerTLS(request.URL.Hostname())
		if err != nil {
			return nil, err
		}
	}
	// This ends a dial that the request has given up on.
	defer once.CloseIdleConnections()
	response, err := once.RoundTrip(request.WithContext(t.ctx))
	if err != nil {
		return nil, unanswered{err}
	}
	response.Body = http.MaxBytesReader(nil, response.Body, maxResponse)
	if response.StatusCode >= http.StatusBadRequest {
		// rabbit-hole would drop the reason of a 401.
		defer response.Body.Close()
		return nil, refusal(response)
	}
	return response, nil
}

func origin(u *url.URL) string { return u.Scheme + "://" + u.Host }

func (c *Client) open(ctx context.Context, api config.ManagementAPI) (*rabbithole.Client, error) {
	return rabbithole.NewTLSClient(api.URL, api.User, api.Password(), transport{ctx, c.cfg})
}

// ask makes one request; what completes "reading ..." in its error.
func ask[T any](ctx context.Context, c *Client, what string, request func(*rabbithole.Client) (T, error)) (T, error) {
	try := func(api config.ManagementAPI) (answer T, err error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		client, err := c.open(ctx, api)
		if err == nil {
			answer, err = request(client)
		}
		if err != nil {
			err = fmt.Errorf("reading %s from %s as user %q: %w", what, api.URL, api.User, err)
		}
		return answer, err
	}
	api := c.api()
	answer, err := try(api)
	if _, silent := errors.AsType[unanswered](err); silent && ctx.Err() == nil && c.movedFrom(ctx, api) {
		return try(c.api())
	}
	return answer, err
}

// get is ask for the fields and parameters that rabbit-hole lacks.
func get[T any](ctx context.Context, c *Client, what, path string) (T, error) {
	return ask(ctx, c, what, func(api *rabbithole.Client) (T, error) { return getJSON[T](ctx, c, api, path) })
}

func getJSON[T any](ctx context.Context, c *Client, api *rabbithole.Client, path string) (answer T, err error) {
	request, err := http.NewRequest(http.MethodGet, api.Endpoint+"/api/"+path, nil)
	if err != nil {
		return answer, err
	}
	request.SetBasicAuth(api.Username, api.Password)
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := transport{ctx, c.cfg}.RoundTrip(request)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return answer, refusal(response)
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer, err
}

// refusal keeps the broker's reason, where the answer has one.
func refusal(response *http.Response) error {
	var body struct{ Reason string }
	if json.NewDecoder(response.Body).Decode(&body) != nil || body.Reason == "" {
		body.Reason = "no reason was given"
	}
	return rabbithole.ErrorResponse{StatusCode: response.StatusCode, Message: http.StatusText(response.StatusCode), Reason: body.Reason}
}

func hasStatus(err error, code int) bool {
	response, _ := errors.AsType[rabbithole.ErrorResponse](err)
	return response.StatusCode == code
}

func notFound(err error) bool { return hasStatus(err, http.StatusNotFound) }

// checkVHost makes sure that a 404 meant absence: a wrong URL or vhost gets the
// same answer. It asks for an exchange that every vhost has.
func (c *Client) checkVHost(ctx context.Context, vhost string) error {
	_, err := ask(ctx, c, fmt.Sprintf("vhost %q", vhost), func(api *rabbithole.Client) (*rabbithole.DetailedExchangeInfo, error) {
		return api.GetExchange(vhost, DefaultExchange)
	})
	return err
}

func withoutStatistics() url.Values { return url.Values{"disable_stats": {"true"}} }
