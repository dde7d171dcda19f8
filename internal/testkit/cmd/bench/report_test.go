package main

import "testing"

func TestVerdictsUseTheMedianOfPairedRounds(t *testing.T) {
	// The ratios are 3, 1 and 4, while the ratio of the medians is only 2.
	ratios := series{3, 10, 20}.over(series{1, 10, 5})
	for _, c := range []struct {
		goal goal
		want string
	}{
		{goal{measured: ratios, atLeast: true, limit: 3}, "met"},
		{goal{measured: ratios, atLeast: true, limit: 3.1}, "MISSED"},
		{goal{measured: ratios, limit: 2.5}, "MISSED"},
		{goal{measured: series{1, 2}, limit: 1.6}, "met"},
		{goal{measured: series{1, 2}, limit: 1.4}, "MISSED"},
		{goal{measured: ratios.over(nil), limit: 9}, "not measured"},
		{goal{measured: ratios.over(series{1, -1, 1}), limit: 9}, "not measured"},
	} {
		if got := c.goal.verdict(); got != c.want {
			t.Errorf("%+v: %s, want %s", c.goal, got, c.want)
		}
	}
}
