package main

import (
	"regexp"
	"strings"
	"testing"
)

func TestASmallPoolMovesTheMinimum(t *testing.T) {
	var out strings.Builder
	if err := report(&out, 3); err != nil {
		t.Fatal(err)
	}
	if rows := regexp.MustCompile(`(?m)^3 +(join|leave) +\d+ms +256 +256 +\d+ +3\.00$`).FindAllString(out.String(), -1); len(rows) != 2 {
		t.Error(out.String())
	}
}
