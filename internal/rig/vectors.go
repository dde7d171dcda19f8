package rig

import (
	"encoding/json"
	"os"
)

// HashVector is where the official stream clients put a key, by number of partitions.
type HashVector struct {
	Key       string
	Partition map[string]int
}

// HashVectors reads the samples for a test that is two folders below the module's root.
func HashVectors(t T) []HashVector {
	t.Helper()
	var file struct{ Vectors []HashVector }
	text, err := os.ReadFile("../../routing/testdata/hash-vectors.json")
	Check(t, "read the vectors", err)
	Check(t, "decode the vectors", json.Unmarshal(text, &file))
	return file.Vectors
}
