package rig

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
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
	_, here, _, _ := runtime.Caller(0)
	text, err := os.ReadFile(filepath.Join(filepath.Dir(here), "../../../routing/testdata/hash-vectors.json"))
	Check(t, "read the vectors", err)
	Check(t, "decode the vectors", json.Unmarshal(text, &file))
	return file.Vectors
}
