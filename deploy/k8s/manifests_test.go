package k8s_test

import (
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// load mounts the sidecar's volumes under a temporary root, and reads its
// settings as it would.
func load(t *testing.T, m manifests, p pod, sidecar container) *config.Config {
	t.Helper()
	files := map[string]map[string]string{}
	for _, volume := range p.Spec.Volumes {
		if name := volume.ConfigMap.Name; name != "" {
			files[volume.Name] = m.find(t, "ConfigMap", name).Data
		}
		if name := volume.Secret.Name; name != "" {
			files[volume.Name] = map[string]string{}
			for key, encoded := range m.find(t, "Secret", name).Data {
				text, err := base64.StdEncoding.DecodeString(encoded)
				rig.Check(t, "decode "+key, err)
				files[volume.Name][key] = string(text)
			}
		}
	}
	root := t.TempDir()
	for _, mount := range sidecar.VolumeMounts {
		rig.Check(t, "mount", os.MkdirAll(filepath.Join(root, mount.MountPath), 0o700))
		for name, text := range files[mount.Name] {
			rig.Check(t, "mount", os.WriteFile(filepath.Join(root, mount.MountPath, name), []byte(text), 0o600))
		}
	}
	var environ []string
	for _, variable := range sidecar.Env {
		if strings.HasPrefix(variable.Value, "/") {
			variable.Value = root + variable.Value
		}
		environ = append(environ, variable.Name+"="+variable.Value)
	}
	cfg, err := config.Load(config.Sources{Environ: environ})
	rig.Check(t, "load the settings", err)
	rig.Check(t, "load the settings", cfg.CheckListen())
	return cfg
}

func TestExampleAgreesWithItsSettings(t *testing.T) {
	m := render(t, "example")
	p := m.pod(t, "orders")
	sidecar := p.Spec.InitContainers[0]
	cfg := load(t, m, p, sidecar)

	if account := cfg.Brokers[0]; account.User != "shardproxy" || account.Password() != "change-me" {
		t.Errorf("the account of %q is not the one in the Secret", account.User)
	}
	if cfg.Listen != "127.0.0.1:5672" {
		t.Errorf("apps are served on %s, want the pod's loopback", cfg.Listen)
	}
	for _, check := range []struct {
		probe
		path string
	}{{sidecar.StartupProbe, "/readyz"}, {sidecar.ReadinessProbe, "/readyz"}, {sidecar.LivenessProbe, "/healthz"}} {
		if got, want := fmt.Sprintf(":%d%s", check.HTTPGet.Port, check.HTTPGet.Path), cfg.Admin+check.path; got != want {
			t.Errorf("the kubelet asks %s, the sidecar serves %s", got, want)
		}
	}
	if live := sidecar.LivenessProbe; live.Failures < 3 || live.Grace == 0 || live.Period*live.Failures+live.Grace > 60 {
		t.Errorf("%+v must outlast a hiccup, and replace a stuck sidecar within a minute", live)
	}
	if cfg.AdminPassword != nil {
		t.Error("a password that everyone knows would show keys")
	}
	const appDrain, windDown = 30 * time.Second, 10 * time.Second
	if period := time.Duration(p.Spec.GraceSeconds) * time.Second; period < appDrain+cfg.Grace+windDown {
		t.Errorf("a grace period of %s does not cover the app and then the sidecar", period)
	}
	var requested int64
	if _, err := fmt.Sscanf(sidecar.Resources.Requests["memory"], "%dMi", &requested); err != nil || requested<<20 < 2*cfg.Memory {
		t.Errorf("a request of %d MiB does not cover a budget of %d bytes and its garbage (%v)", requested, cfg.Memory, err)
	}
}

type port struct {
	Port     string
	Protocol string
}

type selector struct {
	MatchLabels map[string]string `yaml:"matchLabels"`
}

func selects(labels map[string]string, p pod) bool {
	for name, value := range labels {
		if p.Metadata.Labels[name] != value {
			return false
		}
	}
	return len(labels) > 0
}

func TestExamplePeersReachEachOther(t *testing.T) {
	m := render(t, "example")
	p := m.pod(t, "orders")
	cfg := load(t, m, p, p.Spec.InitContainers[0])
	host, gossip, err := net.SplitHostPort(cfg.Join[0])
	if err != nil || cfg.Gossip != ":"+gossip {
		t.Fatalf("gossip is on %s, but peers are sought on %s", cfg.Gossip, cfg.Join)
	}
	service := spec[struct {
		ClusterIP string `yaml:"clusterIP"`
		Selector  map[string]string
	}](t, m, "Service", host)
	if service.ClusterIP != "None" || !selects(service.Selector, p) {
		t.Errorf("%+v does not list the pods", service)
	}
	rule := spec[struct {
		Ingress []struct {
			From []struct {
				Pods selector `yaml:"podSelector"`
			}
			Ports []port
		}
	}](t, m, "NetworkPolicy", "orders").Ingress[0]
	if !selects(rule.From[0].Pods.MatchLabels, p) || !slices.Equal(rule.Ports, []port{{gossip, "TCP"}, {gossip, "UDP"}}) {
		t.Errorf("%+v does not let gossip in", rule)
	}
}

func TestComponentKeepsWhatADeploymentHas(t *testing.T) {
	m := render(t, "testdata/other-app")
	billing := m.pod(t, "shop-billing")
	first := billing.Spec.InitContainers
	if len(first) != 2 || first[0].Name != "shardproxy" || first[0].RestartPolicy != "Always" {
		t.Fatalf("want a native sidecar ahead of the app's own init container, got %+v", first)
	}
	if billing.Spec.GraceSeconds != 600 || len(billing.Spec.Volumes) != 3 || billing.Metadata.Labels["app"] != "billing" {
		t.Errorf("the app's own settings changed: %+v", billing)
	}
	if cfg := load(t, m, billing, first[0]); len(cfg.Management) == 0 || cfg.Management[0].Password() != cfg.Brokers[0].Password() {
		t.Error("the sidecar has no way to read a queue's settings")
	}
	if web := m.pod(t, "shop-web"); len(web.Spec.InitContainers) > 0 {
		t.Error("a Deployment without the label got a sidecar")
	}
}
