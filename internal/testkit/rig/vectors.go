package rig

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// HashVector is where the official stream clients put a key, by number of partitions.
type HashVector struct {
	Key       string
	Partition map[string]int
}

// HashVectors reads the samples that the routing package is tested with.
func HashVectors(t T) []HashVector {
	t.Helper()
	var file struct{ Vectors []HashVector }
	folder, err := exec.Command("go", "list", "-f", "{{.Dir}}", "github.com/shardproxy/shardproxy/routing").Output()
	Check(t, "find the routing package", err)
	text, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(folder)), "testdata/hash-vectors.json"))
	Check(t, "read the vectors", err)
	Check(t, "decode the vectors", json.Unmarshal(text, &file))
	return file.Vectors
}
