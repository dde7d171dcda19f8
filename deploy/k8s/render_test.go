// Package k8s_test holds the manifests and the chart to kustomize, Helm, a real API server and the
// sidecar's own loader.
package k8s_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// need skips without a program, except in .ci/shipping, which installs them.
func need(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil && os.Getenv("TEST_SHIPPING") != "" {
			t.Fatal(err)
		} else if err != nil {
			t.Skipf("%s is missing; .ci/shipping installs it", program)
		}
	}
}

type probe struct {
	HTTPGet struct {
		Path string
		Port int
	} `yaml:"httpGet"`
	Period   int `yaml:"periodSeconds"`
	Failures int `yaml:"failureThreshold"`
	Grace    int `yaml:"terminationGracePeriodSeconds"`
}

type container struct {
	Name          string
	RestartPolicy string `yaml:"restartPolicy"`
	Env           []struct {
		Name, Value string
		ValueFrom   struct {
			SecretKeyRef struct{ Name, Key string } `yaml:"secretKeyRef"`
		} `yaml:"valueFrom"`
	}
	SecurityContext map[string]any `yaml:"securityContext"`
	StartupProbe    probe          `yaml:"startupProbe"`
	ReadinessProbe  probe          `yaml:"readinessProbe"`
	LivenessProbe   probe          `yaml:"livenessProbe"`
	Resources       struct{ Requests, Limits map[string]string }
	VolumeMounts    []struct {
		Name      string
		MountPath string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

type pod struct {
	Metadata struct{ Labels map[string]string }
	Spec     struct {
		GraceSeconds   int         `yaml:"terminationGracePeriodSeconds"`
		InitContainers []container `yaml:"initContainers"`
		Containers     []container
		Volumes        []struct {
			Name      string
			ConfigMap struct{ Name string } `yaml:"configMap"`
			Secret    struct {
				Name string `yaml:"secretName"`
			}
		}
	}
}

type object struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     yaml.Node
}

type manifests struct {
	text    string
	objects []object
}

func render(t *testing.T, folder string) manifests {
	t.Helper()
	need(t, "kubectl")
	return renderWith(t, exec.Command("kubectl", "kustomize", folder))
}

func renderWith(t *testing.T, renderer *exec.Cmd) manifests {
	t.Helper()
	var warnings bytes.Buffer
	renderer.Stderr = &warnings
	text, err := renderer.Output()
	if err != nil || warnings.Len() > 0 {
		t.Fatalf("%s: %v\n%s", renderer.Args[0], err, &warnings)
	}
	m := manifests{text: string(text)}
	for documents := yaml.NewDecoder(strings.NewReader(m.text)); ; {
		var next object
		err := documents.Decode(&next)
		if errors.Is(err, io.EOF) {
			return m
		}
		rig.Check(t, "parse", err)
		m.objects = append(m.objects, next)
	}
}

func (m manifests) find(t *testing.T, kind, name string) object {
	t.Helper()
	for _, candidate := range m.objects {
		if candidate.Kind == kind && candidate.Metadata.Name == name {
			return candidate
		}
	}
	t.Fatalf("there is no %s %q", kind, name)
	return object{}
}

func spec[T any](t *testing.T, m manifests, kind, name string) (decoded T) {
	t.Helper()
	found := m.find(t, kind, name)
	rig.Check(t, "parse "+name, found.Spec.Decode(&decoded))
	return decoded
}

func (m manifests) pod(t *testing.T, deployment string) pod {
	t.Helper()
	return spec[struct{ Template pod }](t, m, "Deployment", deployment).Template
}
