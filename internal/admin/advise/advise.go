// Package advise finds candidate keys in a queue's traffic, and says whether sharding would help.
package advise

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/admin/doctor"
	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// worthwhile is the least speed-up that pays for a sidecar.
	worthwhile = 1.5
	// fewMessages is too small a sample to trust.
	fewMessages = 200
	// smallBacklog is what a consumer that keeps up may have waiting, if that is more than a second's traffic.
	smallBacklog = 10
	// sidecarUser is the account that the printed grant is for.
	sidecarUser = "shardproxy"
)

// Question is what the user asks about.
type Question struct {
	Queue  string
	Shards int
	// Key is the user's own choice, or nil.
	Key routing.Key
}

// Verdict is the advice in one word, which scripts may rely on.
type Verdict string

// The verdicts.
const (
	Shard      Verdict = "shard"
	PlainQueue Verdict = "plain-queue"
	NoKey      Verdict = "no-key"
)

// Report is the output of advise --json.
type Report struct {
	VHost      string      `json:"vhost"`
	Queue      string      `json:"queue"`
	Messages   int         `json:"messages"`
	Live       *Live       `json:"live,omitempty"`
	Shards     int         `json:"shards"`
	Candidates []Candidate `json:"candidates"`
	Verdict    Verdict     `json:"verdict"`
	Reason     string      `json:"reason"`
	Notes      []string    `json:"notes,omitempty"`

	// The rest is empty unless a key would give a speed-up.
	Key []string `json:"key,omitempty"`
	// Policy is YAML for a sidecar's configuration.
	Policy string `json:"policy,omitempty"`
	// SidecarGrant is a rabbitmqctl command.
	SidecarGrant string `json:"sidecar_grant,omitempty"`
}

// Advise rates the keys in traffic that has at least one message. It does no I/O.
func Advise(q Question, traffic *Traffic) *Report {
	samples := unpack(traffic.Messages)
	r := &Report{
		VHost: traffic.VHost, Queue: q.Queue, Messages: len(samples), Live: traffic.Live, Shards: q.Shards,
		Candidates: []Candidate{}, Notes: slices.Clone(traffic.Notes),
	}
	for _, source := range commonSources(samples) {
		key := routing.Key{source}
		if c := rate(key, samples, q.Shards); c.Distinct > 0 && !key.Equal(q.Key) {
			r.Candidates = append(r.Candidates, c)
		}
	}
	slices.SortStableFunc(r.Candidates, rank)
	switch {
	case q.Key != nil:
		r.Candidates = slices.Insert(r.Candidates, 0, rate(q.Key, samples, q.Shards))
		r.judge(r.Candidates[0], true)
	case len(r.Candidates) == 0:
		r.Verdict, r.Reason = NoKey, "No field was found in these messages. Have publishers set a header, or name a source with --key."
	default:
		r.judge(choose(r.Candidates), false)
	}
	if len(samples) < fewMessages {
		r.Notes = append(r.Notes, fmt.Sprintf("A sample of %d is too small to trust.", len(samples)))
	}
	return r
}

func (r *Report) judge(c Candidate, usersChoice bool) {
	key := strings.Join(c.Key, ",")
	switch {
	case !c.covers():
		r.Verdict, r.Reason = NoKey, fmt.Sprintf("Only %s of the messages have %s, and the rest would be in no order. "+
			"Add a second source for them, as in --key A,B, or have publishers set a header.", percent(c.Present), key)
		return
	case c.Unique && !usersChoice:
		r.Verdict, r.Reason = PlainQueue, fmt.Sprintf("One plain queue with several consumers would do: the values of %s do not repeat, so there is no order to keep. "+
			"If they repeat further apart than this sample, name the key with --key.", key)
		return
	case c.MaxSpeedUp < worthwhile:
		r.Verdict, r.Reason = PlainQueue, fmt.Sprintf("One plain queue with a single active consumer would do as well: one value of %s has %s of the messages, "+
			"so no number of shards gives more than %.1fx.", key, percent(c.HottestShare), c.MaxSpeedUp)
		return
	case r.Live.oneConsumerKeepsUp():
		r.Verdict, r.Reason = PlainQueue, fmt.Sprintf("One plain queue would do at this load: its one consumer keeps up. "+
			"When it no longer does, %s allows %.1fx on %d shards.", key, c.SpeedUp, r.Shards)
	default:
		r.Verdict, r.Reason = Shard, fmt.Sprintf("Shard by %s: it allows %.1fx one consumer on %d shards, in order by key. "+
			"If you need no order, or one consumer keeps up, one plain queue would do.", key, c.SpeedUp, r.Shards)
	}
	if !usersChoice {
		r.Notes = append(r.Notes, fmt.Sprintf("Traffic cannot show which messages must stay in order. Check that those with the same %s are the ones, or name another with --key.", key))
	}
	var arguments wire.Table
	if r.Live != nil {
		arguments = r.Live.arguments
	} else {
		r.Notes = append(r.Notes, "If the queue has a dead-letter exchange, the sidecar must also write to that; `shardproxy doctor` checks the grant.")
	}
	r.Key, r.Policy = c.Key, r.policy(c.Key)
	r.SidecarGrant = doctor.GrantCommand(r.VHost, sidecarUser, r.Queue, arguments)
}

func (l *Live) oneConsumerKeepsUp() bool {
	return l != nil && l.Consumers == 1 && l.Backlog != nil && float64(*l.Backlog) <= max(smallBacklog, l.PerSecond)
}

func (r *Report) policy(key []string) string {
	type policy struct {
		Queue  string
		Key    []string `yaml:",flow"`
		Shards int
		From   []string `yaml:",flow,omitempty"`
	}
	var from []string
	if r.Live != nil {
		from = r.Live.exchanges
	}
	name := r.Queue
	if !config.IsBareName(name) || strings.TrimSpace(name) != name {
		name = "^" + regexp.QuoteMeta(name) + "$"
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	// Strings and numbers cannot fail to encode.
	_ = encoder.Encode(map[string][]policy{"policies": {{name, key, r.Shards, from}}})
	return text.String()
}
