package shardproxy_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/shardproxy/shardproxy/"

// imports maps each of the module's packages to what it imports, tests aside.
func imports(t *testing.T) map[string][]string {
	output, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	graph := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(output), module, "")) {
		fields := strings.Fields(line)
		graph[fields[0]] = fields[1:]
	}
	return graph
}

func under(path string, roots []string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return path == root || strings.HasPrefix(path, root+"/") })
}

func TestSomePackagesHaveFewImporters(t *testing.T) {
	graph := imports(t)
	for imported, allowed := range map[string][]string{
		"github.com/hashicorp/memberlist":               {"membership"},
		"go.opentelemetry.io":                           {"telemetry"},
		"github.com/rabbitmq/rabbitmq-stream-go-client": {"internal/backend/stream"},
		"github.com/spf13/cobra":                        {"cmd"},
		"proxy":                                         {"internal/sidecar"},
		"membership":                                    {"internal/sidecar", "internal/testkit/cmd"},
		"internal/testkit/rig":                                  {"internal/testkit/rig", "internal/testkit/cmd", "internal/testkit/soak", "integration"},
	} {
		used := false
		for importer, paths := range graph {
			if slices.ContainsFunc(paths, func(path string) bool { return under(path, []string{imported}) }) {
				if used = true; !under(importer, allowed) {
					t.Errorf("%s imports %s, which only %v may", importer, imported, allowed)
				}
			}
		}
		if !used {
			t.Errorf("nothing imports %s, so its rule is out of date", imported)
		}
	}
}

func TestSomePackagesImportLittle(t *testing.T) {
	graph := imports(t)
	outsideWorld := []string{"net", "os", "log", "crypto/rand", "math/rand", "internal/rabbit", "internal/engine", "internal/controllog"}
	product := []string{"routing", "proxy", "consumerpool", "internal"}
	for importer, forbidden := range map[string][]string{
		"routing":              outsideWorld,
		"consumerpool":         outsideWorld,
		"internal/layout":      outsideWorld,
		"internal/message/origin":      outsideWorld,
		"internal/message/wire":        product,
		"internal/testkit/traffic": product,
		"membership":           {"consumerpool", "internal/engine"},
	} {
		if graph[importer] == nil {
			t.Errorf("%s is gone, so its rule is out of date", importer)
		}
		for _, path := range graph[importer] {
			if under(path, forbidden) {
				t.Errorf("%s imports %s", importer, path)
			}
		}
	}
}
