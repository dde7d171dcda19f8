package shardproxy_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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

// layers is the order of the table in docs/architecture.md. A package may import only later ones, and its own subpackages.
var layers = strings.Fields(`cmd shardproxytest internal/admin internal/sidecar proxy internal/session internal/engine
	internal/declare internal/control internal/backlog internal/inlet internal/consume internal/deadletter internal/parking
	internal/publish internal/bindings internal/read internal/settings internal/sharded internal/loans internal/peers membership internal/reconcile consumerpool
	internal/controllog internal/layout internal/backend internal/rabbit/management internal/config internal/rabbit
	telemetry internal/status internal/support/observe internal/message/origin routing internal/message/wire internal/support`)

var tooling = []string{"internal/testkit", "integration", "deploy", strings.TrimSuffix(module, "/")}

func layerOf(path string) int {
	return slices.IndexFunc(layers, func(layer string) bool { return under(path, []string{layer}) })
}

func TestImportsPointDown(t *testing.T) {
	graph := imports(t)
	for importer, paths := range graph {
		if under(importer, tooling) {
			continue
		}
		if layerOf(importer) < 0 {
			t.Errorf("%s has no place among the layers", importer)
		}
		for _, path := range paths {
			if _, ours := graph[path]; ours && layerOf(path) < layerOf(importer) {
				t.Errorf("%s imports %s, which is not below it", importer, path)
			}
		}
	}
}

func TestSomePackagesHaveFewImporters(t *testing.T) {
	graph := imports(t)
	for imported, allowed := range map[string][]string{
		"github.com/hashicorp/memberlist":               {"membership"},
		"go.opentelemetry.io":                           {"telemetry"},
		"github.com/rabbitmq/amqp091-go":                {"internal/rabbit"},
		"github.com/rabbitmq/rabbitmq-stream-go-client": {"internal/backend/stream"},
		"github.com/spf13/cobra":                        {"cmd"},
		"membership":                                    {"internal/sidecar"},
		"internal/backend/stream":                       {"internal/backend/stream", "internal/sharded", "internal/admin/doctor"},
	} {
		used := false
		for importer, paths := range graph {
			if under(importer, tooling) || !slices.ContainsFunc(paths, func(path string) bool { return under(path, []string{imported}) }) {
				continue
			}
			used = true
			if !under(importer, allowed) {
				t.Errorf("%s imports %s, which only %v may", importer, imported, allowed)
			}
		}
		if !used {
			t.Errorf("nothing imports %s, so its rule is out of date", imported)
		}
	}
}

var pure = []string{"routing", "consumerpool", "internal/layout", "internal/reconcile", "internal/message"}

func TestSomePackagesImportLittle(t *testing.T) {
	outsideWorld := []string{"net", "os", "log", "crypto/rand", "math/rand", "internal/rabbit", "internal/controllog"}
	for importer, paths := range imports(t) {
		for _, path := range paths {
			isProduct := layerOf(path) >= 0
			if under(importer, pure) && under(path, outsideWorld) || importer == "internal/testkit/traffic" && isProduct {
				t.Errorf("%s imports %s", importer, path)
			}
		}
	}
}

func TestSomeCodeStaysInItsPackage(t *testing.T) {
	rules := []struct {
		what    string
		pattern *regexp.Regexp
		applies func(file string) bool
	}{
		{"reads the clock", regexp.MustCompile(`time\.(Now|Since|Until|After|Sleep)\(`), func(file string) bool { return under(file, pure) }},
		{
			"asks which backend it has, in place of its traits", regexp.MustCompile(`([=!]=|case) routing\.(Classic|Quorum|Stream|Plain|Plugin)\b`),
			func(file string) bool { return !under(file, []string{"internal/backend", "internal/sharded/vhost.go"}) },
		},
	}
	err := filepath.WalkDir(".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || layerOf(file) < 0 || filepath.Ext(file) != ".go" || strings.HasSuffix(file, "_test.go") {
			return err
		}
		source, err := os.ReadFile(file)
		for _, rule := range rules {
			if found := rule.pattern.Find(source); found != nil && rule.applies(file) {
				t.Errorf("%s %s: %s", file, rule.what, found)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}
