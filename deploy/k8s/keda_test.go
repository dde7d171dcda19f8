package k8s_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// renderWithKEDA follows the manual, and puts one of KEDA's manifests in place of the example's autoscaler.
func renderWithKEDA(t *testing.T, file string) manifests {
	t.Helper()
	dir := t.TempDir()
	rig.Check(t, "copy the manifests", os.CopyFS(dir, os.DirFS(".")))
	rig.Check(t, "replace the autoscaler", os.Rename(filepath.Join(dir, "keda", file), filepath.Join(dir, "example", "autoscaler.yaml")))
	return render(t, filepath.Join(dir, "example"))
}

// The scaler's calls are made in integration/mainjob.
func TestKEDAManifestsFitTheExample(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"queues.yaml", "streams.yaml"} {
		m := renderWithKEDA(t, file)
		scaled := spec[struct {
			Target   struct{ Name string } `yaml:"scaleTargetRef"`
			Least    *int                  `yaml:"minReplicaCount"`
			Triggers []struct {
				Account  struct{ Name string } `yaml:"authenticationRef"`
				Metadata map[string]string
			}
		}](t, m, "ScaledObject", "orders")
		m.find(t, "Deployment", scaled.Target.Name)
		m.find(t, "TriggerAuthentication", scaled.Triggers[0].Account.Name)
		if scaled.Least == nil || *scaled.Least != 0 {
			t.Errorf("%s does not scale to zero", file)
		}
		if file == "queues.yaml" {
			continue
		}
		counter := m.pod(t, "orders-counter")
		service := spec[struct{ Selector map[string]string }](t, m, "Service", "orders-counter")
		if !selects(service.Selector, counter) || selects(service.Selector, m.pod(t, "orders")) {
			t.Errorf("%+v does not lead to the counter alone", service)
		}
		cfg := load(t, m, counter, counter.Spec.Containers[0])
		if host := scaled.Triggers[0].Metadata["host"]; !strings.HasPrefix(host, "amqp://orders-counter.") || !strings.Contains(host, ".svc"+cfg.Listen) {
			t.Errorf("KEDA asks %s, and the counter listens on %s", host, cfg.Listen)
		}
	}
}
