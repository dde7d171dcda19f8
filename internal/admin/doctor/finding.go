package doctor

import "slices"

// Severity says how much a finding matters.
type Severity string

// The severities. A fault stops sharding, or can lose or reorder messages.
const (
	Fault   Severity = "fault"
	Warning Severity = "warning"
	Note    Severity = "note"
)

// Finding is one thing that is wrong, or could not be checked, and its remedy.
type Finding struct {
	Severity Severity `json:"severity"`
	// Code is stable; docs/operating.md lists them.
	Code  string `json:"code"`
	VHost string `json:"vhost"`
	// Name is the sharded queue concerned, if it is one.
	Name    string `json:"name,omitempty"`
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
}

// Report is the outcome of an examination.
type Report struct {
	VHosts   []string  `json:"vhosts"`
	Findings []Finding `json:"findings"`
	// PluginConfig is the YAML that equals the sharding plugin's policies.
	PluginConfig string `json:"plugin_config,omitempty"`
}

// Count counts the findings of one severity.
func (r *Report) Count(severity Severity) (count int) {
	for _, finding := range r.Findings {
		if finding.Severity == severity {
			count++
		}
	}
	return count
}

func (r *Report) add(finding Finding) {
	if !slices.Contains(r.Findings, finding) {
		r.Findings = append(r.Findings, finding)
	}
}
