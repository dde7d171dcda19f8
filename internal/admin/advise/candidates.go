package advise

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/routing"
)

const (
	// enoughPresent leaves room for a stray message of another kind.
	enoughPresent = 0.99
	// A key whose values repeat less than this orders next to nothing.
	mostlyDistinct = 0.98
	// nearlyAsFast is the share of the best speed-up at which a coarser key is preferred.
	nearlyAsFast = 0.6

	maxShownValue = 64
)

// Candidate is how one key would do on the sample.
type Candidate struct {
	Key []string `json:"key"`
	// Present and HottestShare are shares of all messages, from 0 to 1.
	Present      float64 `json:"present"`
	Distinct     int     `json:"distinct"`
	Hottest      string  `json:"hottest"`
	HottestShare float64 `json:"hottest_share"`
	// SpeedUp is over one consumer, with one consumer for each shard and equal work for each message.
	SpeedUp float64 `json:"speed_up"`
	// MaxSpeedUp is for any number of shards and consumers, since the hottest key is handled one message at a time.
	MaxSpeedUp float64 `json:"max_speed_up"`
	// Unique says that hardly any value came twice.
	Unique bool `json:"unique"`

	identifier bool
}

var (
	identifierName = regexp.MustCompile(`(?i:(^|[^a-z])(id|uuid|guid|key|no|number|ref|sku|subject|tenant|account|customer)$|(order|user|tenant|account|customer)id$)|[a-z](Id|ID|Uuid|UUID|Key|No|Number|Ref)$`)
	// perMessageName matches the ids of a message or a request, which say nothing of what it is about.
	perMessageName = regexp.MustCompile(`(?i)(message|msg|event|request|trace|span|idempotency|seq|sequence)[-_]?(id|uuid|key|no|number)$`)
)

// isIdentifier guesses whether a field names a thing, such as an order, and is not an amount or a state.
// Where the field has no name, it goes by a value.
func isIdentifier(spec, value string) bool {
	if strings.HasPrefix(spec, "routing-key") || strings.HasPrefix(spec, "protobuf:") {
		return strings.ContainsAny(value, "0123456789")
	}
	return identifierName.MatchString(spec) && !perMessageName.MatchString(spec) && spec != "property:app-id" && spec != "property:user-id"
}

func rate(key routing.Key, samples []sample, shards int) Candidate {
	counts, present := map[string]int{}, 0
	for i := range samples {
		if value := key.Of(&samples[i].Message, &samples[i].properties); value != "" {
			counts[value]++
			present++
		}
	}
	total := float64(len(samples))
	c := Candidate{Key: key.Strings(), Present: float64(present) / total, Distinct: len(counts)}
	if present == 0 {
		return c
	}
	placement, loads := (&routing.Generation{Shards: shards}).Placement(), make([]int, shards)
	for value, count := range counts {
		loads[placement.Shard(value)] += count
		if cmp.Or(count-counts[c.Hottest], strings.Compare(c.Hottest, value)) > 0 {
			c.Hottest = value
		}
	}
	// Messages with no key are spread evenly.
	busiest := float64(slices.Max(loads)) + float64(len(samples)-present)/float64(shards)
	c.HottestShare = float64(counts[c.Hottest]) / total
	c.SpeedUp, c.MaxSpeedUp = total/busiest, 1/c.HottestShare
	c.Unique = float64(c.Distinct) > mostlyDistinct*float64(present)
	c.identifier = c.Distinct > 1 && isIdentifier(key.String(), c.Hottest)
	c.Hottest = strings.Clone(c.Hottest[:min(len(c.Hottest), maxShownValue)])
	return c
}

func (c Candidate) covers() bool { return c.Present >= enoughPresent }

// rank lists the likeliest keys first.
func rank(a, b Candidate) int {
	return cmp.Or(trueFirst(a.covers(), b.covers()), trueFirst(a.identifier, b.identifier), trueFirst(!a.Unique, !b.Unique),
		cmp.Compare(b.Present, a.Present), cmp.Compare(b.SpeedUp, a.SpeedUp))
}

// choose takes ranked candidates. Of those that are about as fast as the best it picks the one with the
// fewest values: a key that is too coarse only costs speed, but one that is too fine loses order.
func choose(ranked []Candidate) Candidate {
	first, fastest := ranked[0], 0.0
	// An id that some messages lack is worth more attention than a constant that all have.
	partial := slices.IndexFunc(ranked, func(c Candidate) bool { return c.identifier && !c.Unique && c.Present >= 0.5 })
	if !first.identifier && partial >= 0 {
		return ranked[partial]
	}
	if !first.covers() {
		return first
	}
	alike := slices.DeleteFunc(slices.Clone(ranked), func(c Candidate) bool {
		return !c.covers() || c.identifier != first.identifier || c.Unique != first.Unique
	})
	for _, c := range alike {
		fastest = max(fastest, c.SpeedUp)
	}
	alike = slices.DeleteFunc(alike, func(c Candidate) bool { return c.SpeedUp < nearlyAsFast*fastest })
	return slices.MinFunc(alike, func(a, b Candidate) int { return a.Distinct - b.Distinct })
}
