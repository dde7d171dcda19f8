package k8s_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const lagCase = `
tests:
  - input_series:
      - {series: 'shardproxy_shard_lag_messages{queue="orders", generation="a", shard="0", pod="holder"}', values: '100'}
      - {series: 'shardproxy_shard_lag_messages{queue="orders", generation="a", shard="0", pod="standby"}', values: '90'}
      - {series: 'shardproxy_shard_lag_messages{queue="orders", generation="a", shard="1", pod="holder"}', values: '20'}
      - {series: 'shardproxy_shard_lag_messages{queue="orders", generation="b", shard="0", pod="holder"}', values: '3'}
      - {series: 'shardproxy_shard_lag_messages{queue="other", generation="c", shard="0", pod="holder"}', values: '5000'}
    promql_expr_test:
      - expr: %q
        exp_samples: [{labels: '{queue="orders"}', value: 123}]
`

func TestAutoscalerCountsEachShardOnce(t *testing.T) {
	need(t, "promtool")
	metric := spec[struct {
		Metrics []struct {
			External struct {
				Metric struct {
					Name     string
					Selector selector
				}
			}
		}
	}](t, render(t, "example"), "HorizontalPodAutoscaler", "orders").Metrics[0].External.Metric

	var adapter struct {
		Rules struct {
			External []struct {
				SeriesQuery  string `yaml:"seriesQuery"`
				MetricsQuery string `yaml:"metricsQuery"`
				Name         struct{ As string }
			}
		}
	}
	values, err := os.ReadFile("prometheus-adapter.yaml")
	rig.Check(t, "read the adapter's rule", err)
	rig.Check(t, "parse the adapter's rule", yaml.Unmarshal(values, &adapter))
	rule := adapter.Rules.External[0]
	if rule.Name.As != metric.Name {
		t.Errorf("the adapter offers %s, the autoscaler asks for %s", rule.Name.As, metric.Name)
	}

	series, _, _ := strings.Cut(rule.SeriesQuery, "{")
	matchers := fmt.Sprintf("queue=%q", metric.Selector.MatchLabels["queue"])
	query := strings.NewReplacer("<<.Series>>", series, "<<.LabelMatchers>>", matchers).Replace(rule.MetricsQuery)
	file := filepath.Join(t.TempDir(), "lag.yaml")
	rig.Check(t, "write the case", os.WriteFile(file, fmt.Appendf(nil, lagCase, query), 0o600))
	if output, err := exec.Command("promtool", "test", "rules", file).CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, output)
	}
}
