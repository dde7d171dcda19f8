package layout

import (
	"errors"
	"strconv"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

func TestQueuesOfAVHostAreLimited(t *testing.T) {
	h, next := withQueue(t, generation("a", routing.Classic, 1)), proposal("", generation("b", routing.Classic, 1))
	next.Queue = "one more"
	for len(h.Layouts) < MaxLayouts-1 {
		h.Layouts[strconv.Itoa(len(h.Layouts))] = h.layout()
	}
	if _, verdict := h.Apply(next); verdict != nil {
		t.Errorf("the last queue that fits was refused: %v", verdict)
	}
	h.Layouts["last"] = h.layout()
	if _, verdict := h.Apply(next); !errors.Is(verdict, ErrLimit) {
		t.Errorf("a queue past the limit got %v", verdict)
	}
}
