package routing

import (
	"testing"
	"time"
)

func checkSpellings[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad ...string) {
	t.Helper()
	for text, want := range good {
		if got, err := parse(text); err != nil || got != want {
			t.Errorf("%q is %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range bad {
		if got, err := parse(text); err == nil {
			t.Errorf("%q was accepted as %v", text, got)
		}
	}
}

func TestParseSize(t *testing.T) {
	checkSpellings(t, ParseSize, map[string]int64{"500": 500, "20gb": 20e9, "64 MB": 64e6, "96MiB": 96 << 20, "128Mi": 128 << 20, "1.5kb": 1500, "010": 10},
		"", "mb", "-1", "64m", "1.000", "1,5gb", "9999999tb1", "99999999tb")
}

func TestParseAge(t *testing.T) {
	checkSpellings(t, ParseAge, map[string]time.Duration{
		"0": 0, "500ms": 500 * time.Millisecond, "1h30m": 90 * time.Minute, "1.5h": 90 * time.Minute, "7D": 7 * day, "7 d": 7 * day,
		"1M": month, "1m": time.Minute, "1Y": year, "PT10M30S": 630 * time.Second, "p1dt1m": day + time.Minute, "P1M": month,
	}, "", "7", "-1s", "P", "PT", "1x", "1s2", "1H30M", "300Y", "200Y200Y", "P1.2.3D")
}

func TestParseStart(t *testing.T) {
	eight := Start{Kind: StartTime, Time: time.Date(2026, 1, 31, 8, 0, 0, 0, time.UTC)}
	checkSpellings(t, ParseStart, map[string]Start{
		"First": {}, "last": {Kind: StartLast}, " next": {Kind: StartNext}, "0": {Kind: StartOffset}, "42": {Kind: StartOffset, Offset: 42},
		"2026-01-31T09:00:00+01:00": eight, "2026-01-31 08:00:00Z": eight, "2h": {Kind: StartAgo, Ago: 2 * time.Hour},
	}, "", "-1", "offset", "2026-01-31", "2026-01-31T08:00:00")
}
