package config

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"sync"
)

// readFile reads the file that a setting names.
func readFile(v value) ([]byte, error) {
	path, err := v.text()
	if err != nil {
		return nil, v.blame(err)
	}
	file, err := os.Open(path) //nolint:gosec // The operator names the file.
	if err != nil {
		return nil, v.blame(err)
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(content) > maxFileSize {
		err = fmt.Errorf("%s is larger than %d bytes", path, maxFileSize)
	}
	return content, v.blame(err)
}

// renewed is what some files hold, which may be replaced at any time.
type renewed[T any] struct {
	files []value
	parse func(contents [][]byte) (T, error)

	mu       sync.Mutex
	contents [][]byte
	current  T
	failing  bool
}

// renewable checks the files now, unless offline, and returns a function that
// gives what they hold at the time of each call.
func renewable[T any](offline bool, parse func([][]byte) (T, error), files ...value) (func() T, error) {
	r := &renewed[T]{files: files, parse: parse}
	if offline {
		return r.get, nil
	}
	return r.get, r.refresh()
}

// get keeps the last good value while a renewal is half done.
func (r *renewed[T]) get() T {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.refresh()
	switch {
	case err == nil || r.failing:
	case r.contents == nil:
		slog.Warn("a file cannot be used", "error", err)
	default:
		slog.Warn("a renewed file cannot be used, so its earlier content stays in force", "error", err)
	}
	r.failing = err != nil
	return r.current
}

func (r *renewed[T]) refresh() error {
	contents, err := parseEach(r.files, readFile)
	if err != nil || slices.EqualFunc(contents, r.contents, bytes.Equal) {
		return err
	}
	parsed, err := r.parse(contents)
	if err == nil {
		r.contents, r.current = contents, parsed
	}
	return r.files[0].blame(err)
}
