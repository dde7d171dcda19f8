package routing

import "fmt"

// Outcome is what became of one policy when a name was looked up.
type Outcome string

// The outcomes. A policy that fails in several ways gets the first of these.
const (
	Chosen        Outcome = "chosen"
	ReservedName  Outcome = "reserved"
	WrongPattern  Outcome = "pattern"
	WrongVHost    Outcome = "vhost"
	WrongKind     Outcome = "kind"
	LowerPriority Outcome = "priority"
)

// Verdict says why a policy does or does not apply to a name.
type Verdict struct {
	Outcome Outcome
	Reason  string
}

// Explain gives a verdict for each policy, in order. It chooses as Match does.
func (ps Policies) Explain(vhost string, kind Kind, name string) []Verdict {
	chosen := ps.Match(vhost, kind, name)
	verdicts := make([]Verdict, len(ps))
	for i := range ps {
		verdicts[i] = ps[i].verdict(chosen, vhost, kind, name)
	}
	return verdicts
}

func (p *Policy) verdict(chosen *Policy, vhost string, kind Kind, name string) Verdict {
	switch {
	case p == chosen:
		return Verdict{Chosen, "applies"}
	case IsReserved(name):
		return Verdict{ReservedName, "the name belongs to the broker, the sharding plugin or shardproxy"}
	case !p.Pattern.MatchString(name):
		return Verdict{WrongPattern, "its pattern does not match the name"}
	case p.VHost != "" && ("/"+vhost == p.VHost || vhost == "/"+p.VHost):
		return Verdict{WrongVHost, fmt.Sprintf("it is for vhost %q, not %q; in a URL, a vhost's leading slash is written %%2F", p.VHost, vhost)}
	case !p.AppliesTo(vhost):
		return Verdict{WrongVHost, fmt.Sprintf("it is for vhost %q, not %q", p.VHost, vhost)}
	case p.Kind != kind:
		return Verdict{WrongKind, fmt.Sprintf("it is for %ss, not %ss", p.Kind, kind)}
	case p.Priority < chosen.Priority:
		return Verdict{LowerPriority, fmt.Sprintf("its priority %d is below %d", p.Priority, chosen.Priority)}
	}
	return Verdict{LowerPriority, fmt.Sprintf("an earlier policy has the same priority, %d", p.Priority)}
}
