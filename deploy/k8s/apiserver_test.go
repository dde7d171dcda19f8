package k8s_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const restrictedNamespace = `
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default}
`

type kubectl func(input string, args ...string) (string, error)

// startAPIServer runs a control plane with no nodes and no controllers.
func startAPIServer(t *testing.T) kubectl {
	need(t, "etcd", "kube-apiserver", "kubectl")
	dir, token := rig.TempDir(t), rand.Text()
	write := func(name string, content []byte) string {
		rig.Check(t, "write "+name, os.WriteFile(filepath.Join(dir, name), content, 0o600))
		return filepath.Join(dir, name)
	}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	rig.Check(t, "make a key", err)
	keyFile := write("accounts.key", pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))

	store, port := "http://"+rig.FreeAddress(t), strconv.Itoa(rig.FreePort(t))
	rig.StartProcess(t, exec.Command("etcd", "--data-dir", filepath.Join(dir, "etcd"), "--unsafe-no-fsync",
		"--listen-client-urls", store, "--advertise-client-urls", store, "--listen-peer-urls", "http://"+rig.FreeAddress(t)))
	serve := exec.Command("kube-apiserver", "--etcd-servers", store, "--cert-dir", dir,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port", port, "--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.0.0.0/24", "--token-auth-file", write("tokens", []byte(token+",admin,1,system:masters\n")),
		"--service-account-issuer=https://127.0.0.1", "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile)
	var log strings.Builder
	serve.Stderr = &log
	server := rig.StartProcess(t, serve)

	// An empty kubeconfig keeps kubectl away from the user's own clusters.
	flags := []string{"--kubeconfig", write("kubeconfig", nil), "--cache-dir", filepath.Join(dir, "cache"),
		"--server=https://127.0.0.1:" + port, "--certificate-authority", filepath.Join(dir, "apiserver.crt"),
		"--token", token, "--namespace=shop", "--warnings-as-errors"}
	run := func(input string, args ...string) (string, error) {
		command := exec.Command("kubectl", append(args, flags...)...)
		command.Stdin = strings.NewReader(input)
		output, err := command.CombinedOutput()
		return string(output), err
	}
	rig.Within(t, 2*rig.Patience, "the API server is ready", func() bool {
		if server.Exited() {
			t.Fatalf("kube-apiserver ended:\n%s", &log)
		}
		if !rig.Listening("127.0.0.1:" + port) {
			return false
		}
		_, err := run("", "get", "--raw=/readyz")
		return err == nil
	})
	return run
}

func (run kubectl) must(t *testing.T, input string, args ...string) string {
	t.Helper()
	output, err := run(input, args...)
	if err != nil {
		t.Fatalf("kubectl %s: %v\n%s", args[0], err, output)
	}
	return output
}

func TestRestrictedNamespaceTakesTheExamples(t *testing.T) {
	t.Parallel()
	// The server lacks KEDA's kinds, so of those manifests it gets the counter.
	counter := slices.DeleteFunc(strings.Split(renderWithKEDA(t, "streams.yaml").text, "\n---\n"), func(object string) bool {
		return strings.Contains(object, "apiVersion: keda.sh/")
	})
	examples := []struct{ name, deployment, text string }{
		{"kustomize", "orders", render(t, "example").text},
		{"KEDA's counter", "orders-counter", strings.Join(counter, "\n---\n")},
		{"Helm", "orders", renderChart(t, "").text},
	}
	run := startAPIServer(t)
	run.must(t, restrictedNamespace, "apply", "--filename=-")
	for _, example := range examples {
		t.Run(example.name, func(t *testing.T) { run.checkRestricted(t, example.text, example.deployment) })
	}
}

func (run kubectl) checkRestricted(t *testing.T, example, deployment string) {
	t.Cleanup(func() { run.must(t, example, "delete", "--filename=-", "--wait=false") })
	run.must(t, example, "apply", "--filename=-", "--validate=strict")

	// A Deployment only earns a warning. The level is enforced on its pods.
	var template struct {
		Spec json.RawMessage
	}
	rig.Check(t, "parse", json.Unmarshal([]byte(run.must(t, "", "get", "deployment/"+deployment, "--output=jsonpath={.spec.template}")), &template))
	pod := `{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "orders-"}, "spec": ` + string(template.Spec) + "}"
	run.must(t, pod, "create", "--filename=-")

	escalating := strings.NewReplacer("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true",
		`"allowPrivilegeEscalation":false`, `"allowPrivilegeEscalation":true`)
	for _, violation := range []struct{ verb, manifest, want string }{
		{"apply", example, `would violate PodSecurity "restricted`},
		{"create", pod, `violates PodSecurity "restricted`},
	} {
		output, err := run(escalating.Replace(violation.manifest), violation.verb, "--filename=-", "--dry-run=server")
		if err == nil || !strings.Contains(output, violation.want) || !strings.Contains(output, `"shardproxy"`) {
			t.Errorf("a sidecar that may gain privileges was not refused: %v\n%s", err, output)
		}
	}
}
