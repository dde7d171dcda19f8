package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// series holds one figure for each round.
type series []float64

// quantile interpolates between neighbours. An empty series gives NaN.
func (s series) quantile(q float64) float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	position := q * float64(len(s)-1)
	below, above := sorted[int(position)], sorted[int(math.Ceil(position))]
	if below == above {
		return below
	}
	return below + (above-below)*(position-math.Floor(position))
}

func (s series) median() float64 { return s.quantile(0.5) }

// pair combines two series round by round, so that drift cancels out.
func (s series) pair(other series, combine func(a, b float64) float64) series {
	result := make(series, min(len(s), len(other)))
	for i := range result {
		result[i] = combine(s[i], other[i])
	}
	return result
}

// over gives NaN for a round whose base was too small to measure.
func (s series) over(base series) series {
	return s.pair(base, func(a, b float64) float64 {
		if b <= 0 {
			return math.NaN()
		}
		return a / b
	})
}

func (s series) plus(other series) series {
	return s.pair(other, func(a, b float64) float64 { return a + b })
}

func (s series) minus(other series) series {
	return s.pair(other, func(a, b float64) float64 { return a - b })
}

// goal is a target and what was measured against it.
type goal struct {
	what     string
	measured series
	atLeast  bool
	limit    float64
	unit     string
}

func (b *bench) atLeast(limit float64, unit, what string, measured series) {
	b.goals = append(b.goals, goal{what, measured, true, limit, unit})
}

func (b *bench) atMost(limit float64, unit, what string, measured series) {
	b.goals = append(b.goals, goal{what, measured, false, limit, unit})
}

func (g goal) verdict() string {
	switch median := g.measured.median(); {
	case len(g.measured) == 0 || slices.ContainsFunc(g.measured, math.IsNaN):
		return "not measured"
	case median == g.limit || (median > g.limit) == g.atLeast:
		return "met"
	default:
		return "MISSED"
	}
}

func printGoals(goals []goal) {
	fmt.Println("\n== targets")
	t := newTable("what", "target", "median", "range", "")
	for _, g := range goals {
		bound := "<= "
		if g.atLeast {
			bound = ">= "
		}
		t.row(g.what, bound+figure(g.limit)+g.unit, figure(g.measured.median())+g.unit,
			figure(g.measured.quantile(0))+" to "+figure(g.measured.quantile(1)), g.verdict())
	}
	t.print()
}

type table struct{ writer *tabwriter.Writer }

func newTable(headings ...any) table {
	t := table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)}
	t.row(headings...)
	return t
}

// row shows a series as its median.
func (t table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		switch cell := cell.(type) {
		case series:
			texts[i] = figure(cell.median())
		case float64:
			texts[i] = figure(cell)
		default:
			texts[i] = fmt.Sprint(cell)
		}
	}
	_, _ = fmt.Fprintln(t.writer, strings.Join(texts, "\t"))
}

func (t table) print() { _ = t.writer.Flush() }

func figure(value float64) string {
	switch {
	case math.IsNaN(value):
		return "-"
	case math.Abs(value) >= 100:
		return strconv.FormatFloat(value, 'f', 0, 64)
	default:
		return strconv.FormatFloat(value, 'g', 3, 64)
	}
}

func in(unit, d time.Duration) float64 { return float64(d) / float64(unit) }
