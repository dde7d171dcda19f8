// Package doctor checks a configuration against a live broker. It changes nothing there.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
)

// vhostTimeout bounds the examination of one vhost.
const vhostTimeout = 2 * time.Minute

// visit is the examination of one vhost.
type visit struct {
	cfg    *config.Config
	report *Report
	vhost  string

	connection *rabbit.Connection
	// state is empty when the control log cannot be read, which logRead tells.
	state    *layout.State
	logRead  bool
	subjects []*subject

	// api is nil when the management API cannot be used, and the rest is then empty.
	api               *management.Client
	administrator     bool
	policies          []management.Policy
	queues, exchanges []string
}

// Examine looks at the vhost of the broker's URL, and at those that policies name.
func Examine(ctx context.Context, cfg *config.Config) *Report {
	report := &Report{VHosts: []string{cfg.Brokers[0].VHost}, Findings: []Finding{}}
	for _, policy := range cfg.Policies {
		if policy.VHost != "" && !slices.Contains(report.VHosts, policy.VHost) {
			report.VHosts = append(report.VHosts, policy.VHost)
		}
	}
	var visits []*visit
	for _, vhost := range report.VHosts {
		v := &visit{cfg: cfg, report: report, vhost: vhost, state: &layout.State{}}
		if v.run(ctx) {
			visits = append(visits, v)
		} else if len(visits) == 0 {
			return report
		}
	}
	checkPoliciesMatch(visits)
	report.PluginConfig = pluginConfig(visits)
	return report
}

func (v *visit) find(severity Severity, code, name, problem, fix string) {
	v.report.add(Finding{severity, code, v.vhost, name, problem, fix})
}

// run reports whether the vhost could be entered.
func (v *visit) run(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, vhostTimeout)
	defer cancel()
	v.connect(ctx)
	if v.connection == nil {
		return false
	}
	defer v.connection.Shutdown()
	defer context.AfterFunc(ctx, v.connection.Abort)()
	v.checkRelease(v.connection.Property("product"), v.connection.Property("version"))
	v.readLog(ctx)
	v.readDefinitions(ctx)
	for _, check := range []func(context.Context) error{
		v.checkStreamFlag, v.findSubjects, v.checkSettingsKnown, v.checkOwnGrants, v.checkStreams,
		v.checkLayouts, v.checkOrphans, v.checkBrokerPolicies, v.checkBindings, v.checkBypass,
	} {
		if err := check(ctx); err != nil {
			v.find(Fault, "check-failed", "", "a check could not finish: "+err.Error(), "remove the cause, and run doctor again")
		}
	}
	return true
}

// connect tries every address, since a sidecar would hide one that is down.
func (v *visit) connect(ctx context.Context) {
	var failures []error
	for _, endpoint := range v.cfg.Brokers {
		dialer := v.cfg.Dialer()
		dialer.Endpoints = []rabbit.Endpoint{endpoint}
		connection, err := dialer.Connect(ctx, v.vhost, "doctor")
		switch {
		case err != nil:
			failures = append(failures, fmt.Errorf("as user %q, %w", endpoint.User, err))
		case v.connection == nil:
			v.connection = connection
		default:
			connection.Shutdown()
		}
	}
	for _, err := range failures {
		switch {
		case errors.Is(err, rabbit.ErrNotAllowed):
			v.find(Fault, "vhost-refused", "", err.Error(), "check that the vhost exists (in a URL, its leading slash is written %2F), then run: "+
				v.setPermissions(v.leastGrant(v.cfg.Brokers[0].User)))
		case errors.Is(err, rabbit.ErrAccessRefused):
			v.find(Fault, "login-refused", "", err.Error(), "correct the account in `broker`, or make it with rabbitmqctl add_user; guest works only on the broker's own host")
		case v.connection != nil:
			v.find(Warning, "broker-unreachable", "", err.Error(), "start that node, or remove it from `broker`")
		default:
			v.find(Fault, "broker-unreachable", "", err.Error(), "check the host, the port and amqp:// or amqps:// in `broker`, the broker_tls_ settings, and that the broker runs")
		}
	}
}

func (v *visit) readLog(ctx context.Context) {
	state, err := controllog.Peek(ctx, v.connection)
	switch {
	case err == nil:
		v.state, v.logRead = state, true
	case errors.Is(err, layout.ErrNewer):
		v.find(Fault, "control-log", "", err.Error(), "use the newest release of shardproxy that runs in this vhost")
	default:
		v.find(Fault, "control-log", "", "the control log cannot be read: "+err.Error(),
			"the account must be allowed to read "+controllog.Name+", and the node must hold a replica of it (rabbitmq-streams add_replica)")
	}
}

func (v *visit) readDefinitions(ctx context.Context) {
	api := management.New(v.cfg).IfReachable(ctx)
	if api == nil {
		v.find(Warning, "no-management", "", "without `management`, sidecars cannot follow broker policies or see plugin shards on other nodes, and most checks are skipped",
			"rabbitmq-plugins enable rabbitmq_management, and set `management` to its URL")
		return
	}
	var err error
	v.administrator, err = api.IsAdministrator(ctx)
	if err == nil {
		var failures [3]error
		v.policies, failures[0] = api.Policies(ctx, v.vhost)
		v.queues, failures[1] = api.QueueNames(ctx, v.vhost)
		v.exchanges, failures[2] = api.ExchangeNames(ctx, v.vhost)
		err = cmp.Or(failures[:]...)
	}
	if err != nil {
		v.find(Fault, "management-unusable", "", "sidecars cannot follow broker policies: "+err.Error(),
			"check the URL, run rabbitmq-plugins enable rabbitmq_management, and give the account the tag management (rabbitmqctl set_user_tags)")
		return
	}
	v.api = api
	if !v.administrator {
		v.find(Note, "limited-view", "", "the grants and connections of other users were not checked",
			"run doctor once with an administrator in --management-user and --management-password-file")
	}
}
