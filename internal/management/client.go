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
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/config"
)

const (
	requestTimeout = 10 * time.Second
	maxResponse    = 64 << 20
)

// Client is safe for concurrent use, and keeps no connection open.
type Client struct{ cfg *config.Config }

// New returns nil when no management URL is configured.
func New(cfg *config.Config) *Client {
	if cfg.Management == "" {
		return nil
	}
	return &Client{cfg}
}

// transport gives rabbit-hole's requests a context, current TLS settings and a
// limit on the answer.
type transport struct {
	ctx context.Context
	cfg *config.Config
}

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	once := &http.Transport{DisableKeepAlives: true}
	if request.URL.Scheme == "https" {
		var err error
		if once.TLSClientConfig, err = t.cfg.BrokerTLS(request.URL.Hostname()); err != nil {
			return nil, err
		}
	}
	response, err := once.RoundTrip(request.WithContext(t.ctx))
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxResponse)
	}
	return response, err
}

// ask makes one request; what completes "reading ..." in its error.
func ask[T any](ctx context.Context, c *Client, what string, request func(*rabbithole.Client) (T, error)) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	api, err := rabbithole.NewTLSClient(c.cfg.Management, c.cfg.ManagementUser, c.cfg.ManagementPassword(), transport{ctx, c.cfg})
	if err == nil {
		answer, err = request(api)
	}
	if err != nil {
		err = fmt.Errorf("reading %s from %s as user %q: %w", what, c.cfg.Management, c.cfg.ManagementUser, err)
	}
	return answer, err
}

// get is ask for the fields and parameters that rabbit-hole lacks.
func get[T any](ctx context.Context, c *Client, what, path string) (T, error) {
	return ask(ctx, c, what, func(api *rabbithole.Client) (answer T, err error) {
		request, err := http.NewRequest(http.MethodGet, api.Endpoint+"/api/"+path, nil)
		if err != nil {
			return answer, err
		}
		request.SetBasicAuth(api.Username, api.Password)
		limited, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		response, err := transport{limited, c.cfg}.RoundTrip(request)
		if err != nil {
			return answer, err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return answer, rabbithole.ErrorResponse{StatusCode: response.StatusCode, Message: http.StatusText(response.StatusCode)}
		}
		err = json.NewDecoder(response.Body).Decode(&answer)
		return answer, err
	})
}

func notFound(err error) bool {
	response, _ := errors.AsType[rabbithole.ErrorResponse](err)
	return response.StatusCode == http.StatusNotFound
}

// checkVHost makes sure that a 404 meant absence: a wrong URL or vhost gets the
// same answer. It asks for an exchange that every vhost has.
func (c *Client) checkVHost(ctx context.Context, vhost string) error {
	_, err := ask(ctx, c, fmt.Sprintf("vhost %q", vhost), func(api *rabbithole.Client) (*rabbithole.DetailedExchangeInfo, error) {
		return api.GetExchange(vhost, DefaultExchange)
	})
	return err
}

func withoutStatistics() url.Values { return url.Values{"disable_stats": {"true"}} }
