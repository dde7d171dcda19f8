package monitoring_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/telemetry"
)

var metricName = regexp.MustCompile(`\b(shardproxy|messaging)_\w+`)

func promtool(t *testing.T, stdin string, args ...string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil {
		rig.Missing(t, "promtool")
	}
	cmd := exec.CommandContext(t.Context(), "promtool", args...)
	cmd.Stdin = strings.NewReader(stdin)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("promtool %v: %v\n%s", args, err, output)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	rig.Check(t, "reading", err)
	return string(content)
}

func scrape(t *testing.T) string {
	t.Helper()
	served, err := telemetry.Start(t.Context(), telemetry.Options{Admin: "127.0.0.1:0", Local: func() status.Report {
		return status.Report{
			Problems: []status.Problem{{Code: "not-sharded", VHost: "/", Queue: "orders"}},
			Queues:   []status.QueueReport{{VHost: "/", Name: "orders", Generations: []status.GenerationReport{{ID: "g", Shards: make([]status.ShardReport, 1)}}}},
		}
	}})
	rig.Check(t, "starting", err)
	defer func() { rig.Check(t, "stopping", served.Shutdown(t.Context())) }()
	served.Hooks().ConfirmLatency("/", "orders", time.Millisecond)
	response, err := http.Get("http://" + served.Address() + "/metrics")
	rig.Check(t, "scraping", err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	rig.Check(t, "scraping", err)
	return string(body)
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool(t, "", "test", "rules", "alerts_test.yaml")
}

func TestMetricsFollowPrometheusConventions(t *testing.T) {
	promtool(t, scrape(t), "check", "metrics")
}

func TestEveryNamedMetricExists(t *testing.T) {
	served := scrape(t)
	for _, file := range []string{"alerts.yaml", "dashboard.json", "../../docs/operating.md"} {
		names := metricName.FindAllString(read(t, file), -1)
		if len(names) == 0 {
			t.Errorf("%s names no metric", file)
		}
		for _, name := range names {
			if !strings.Contains(served, "\n"+name+"{") && !strings.Contains(served, "# TYPE "+name+" ") {
				t.Errorf("%s names %s, which /metrics lacks", file, name)
			}
		}
	}
}

func TestEveryMetricAndAlertIsDocumented(t *testing.T) {
	manual := read(t, "../../docs/operating.md")
	defined := regexp.MustCompile(`(?:# TYPE|alert:) ((?:[sS]hardproxy|messaging)\w+)`)
	for _, match := range defined.FindAllStringSubmatch(scrape(t)+read(t, "alerts.yaml"), -1) {
		if !strings.Contains(manual, "`"+match[1]+"`") {
			t.Errorf("the manual lacks %s", match[1])
		}
	}
}

func TestDashboardQueriesParse(t *testing.T) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	rig.Check(t, "parsing the dashboard", json.Unmarshal([]byte(read(t, "dashboard.json")), &dashboard))
	var rules []string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules = append(rules, fmt.Sprintf("{record: query%d, expr: %q}", len(rules), strings.ReplaceAll(target.Expr, "$__rate_interval", "1m")))
		}
	}
	if len(rules) == 0 {
		t.Fatal("the dashboard has no query")
	}
	path := filepath.Join(t.TempDir(), "rules.yaml")
	rig.Check(t, "writing", os.WriteFile(path, []byte("groups: [{name: dashboard, rules: ["+strings.Join(rules, ", ")+"]}]"), 0o600))
	promtool(t, "", "check", "rules", path)
}
