package management

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const (
	// probeTimeout is short, since an app may be waiting and a firewall says nothing.
	probeTimeout = 2 * time.Second
	probeMemory  = 10 * time.Second
)

// finding is what the probes of guessed URLs have shown.
type finding struct {
	at        time.Time
	reachable bool
	// index is the place of the API that answered last.
	index int
	// failure outlasts a success, since its reader may ask late.
	failure string
}

// IfReachable returns c, or nil when there is no API to ask. A URL that was
// given always counts, so that its faults are reported and not worked around.
func (c *Client) IfReachable(ctx context.Context) *Client {
	if c == nil || !c.cfg.ManagementGuessed {
		return c
	}
	found := c.finding()
	if time.Since(found.at) >= probeMemory {
		// One caller's end must not fail the probe that others share.
		probe := c.probes.DoChan("", func() (any, error) { return c.probe(context.WithoutCancel(ctx)), nil })
		select {
		case <-ctx.Done():
			return nil
		case result := <-probe:
			found = result.Val.(finding)
		}
	}
	if !found.reachable {
		return nil
	}
	return c
}

// WhyUnreachable says why IfReachable last returned nil. Call it on the client
// that New made.
func (c *Client) WhyUnreachable() string {
	if c == nil {
		return "management is off"
	}
	if failure := c.finding().failure; failure != "" {
		return failure
	}
	return "the management API has not answered yet"
}

func (c *Client) finding() finding {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.found
}

func (c *Client) api() config.ManagementAPI { return c.cfg.Management[c.finding().index] }

// probe asks all hosts at once, so that silent ones share one timeout. The host
// in use stays for as long as it answers.
func (c *Client) probe(ctx context.Context) finding {
	found := c.finding()
	if time.Since(found.at) < probeMemory {
		return found
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	answers := make([]chan error, len(c.cfg.Management))
	for i, api := range c.cfg.Management {
		answers[i] = make(chan error, 1)
		asking.Go(func() { answers[i] <- c.greet(ctx, api) })
	}
	var failures []string
	for i := range answers {
		index := (found.index + i) % len(answers)
		err := <-answers[index]
		found.reachable = err == nil
		if found.reachable {
			found.index = index
			break
		}
		api := c.cfg.Management[index]
		failures = append(failures, fmt.Sprintf("%s as user %q: %v", api.URL, api.User, err))
	}
	found.at = time.Now()
	if !found.reachable {
		found.failure = "no management API was found at " + strings.Join(failures, "; nor at ")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.found = found
	return found
}

func (c *Client) greet(ctx context.Context, api config.ManagementAPI) error {
	client, err := c.open(ctx, api)
	if err != nil {
		return err
	}
	who, err := getJSON[struct{ Name string }](ctx, c, client, "whoami")
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("no answer within %s", probeTimeout)
	case hasStatus(err, http.StatusUnauthorized):
		return errors.New("the login was refused; the account needs the tag management")
	case err == nil && who.Name == "":
		return errors.New("the answer is not RabbitMQ's")
	case err == nil && api.Suspect != nil:
		return c.checkCluster(ctx, client, *api.Suspect)
	}
	return err
}

// checkCluster refuses the API of another broker on the same host, whose
// policies would pass for ours. Test machines often run several, all with guest.
func (c *Client) checkCluster(ctx context.Context, api *rabbithole.Client, endpoint rabbit.Endpoint) error {
	cluster, err := getJSON[struct{ Name string }](ctx, c, api, "cluster-name")
	if known, _ := c.clusters.Load(endpoint.Address); err != nil || known == cluster.Name {
		return err
	}
	dialer := c.cfg.Dialer()
	dialer.Endpoints = []rabbit.Endpoint{endpoint}
	connection, err := dialer.Connect(ctx, endpoint.VHost, "management check")
	if err != nil {
		return fmt.Errorf("cannot tell whose API it is: %w", err)
	}
	defer connection.Shutdown()
	own := connection.Property("cluster_name")
	c.clusters.Store(endpoint.Address, own)
	if own != cluster.Name {
		return fmt.Errorf("it belongs to cluster %q, and the broker is in %q", cluster.Name, own)
	}
	return nil
}

// movedFrom looks again after a guessed API fell silent, and reports whether
// another host answers in its place.
func (c *Client) movedFrom(ctx context.Context, silent config.ManagementAPI) bool {
	c.mu.Lock()
	if c.found.reachable && c.cfg.Management[c.found.index].URL == silent.URL {
		c.found.at = time.Time{}
	}
	c.mu.Unlock()
	return len(c.cfg.Management) > 1 && c.IfReachable(ctx) != nil && c.api().URL != silent.URL
}
