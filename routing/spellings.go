package routing

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day = 24 * time.Hour
	// A month and a year are as long as the broker counts them.
	month = 30 * day
	year  = 365 * day

	// maxQuantity is the longest text that can be a size or an interval.
	maxQuantity = 64
	decimal     = `(\d+(?:\.\d+)?)`
)

var (
	sizeSpelling = regexp.MustCompile(`^` + decimal + ` *([a-z]*)$`)
	sizeUnits    = map[string]int64{
		"": 1, "b": 1,
		"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
		"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40,
		"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
	}

	intervalPart  = regexp.MustCompile(decimal + ` *([A-Za-z]+) *`)
	intervalUnits = map[string]time.Duration{
		"ms": time.Millisecond, "s": time.Second, "S": time.Second, "m": time.Minute, "h": time.Hour, "H": time.Hour,
		"d": day, "D": day, "w": 7 * day, "W": 7 * day, "M": month, "y": year, "Y": year,
	}
	isoInterval = regexp.MustCompile(`^P((?:[\d.]+[YMWD])*)(?:T((?:[\d.]+[HMS])+))?$`)
)

// ParseSize reads a number of bytes. As on the broker, kb, mb, gb and tb are
// powers of 1000, and KiB, MiB, GiB and TiB (or Ki, Mi, Gi, Ti) powers of 1024.
func ParseSize(text string) (int64, error) {
	if parts := sizeSpelling.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); parts != nil {
		size, fits := scale(parts[1], sizeUnits[parts[2]])
		if wholeBytes := len(parts[2]) > 1 || !strings.Contains(parts[1], "."); fits && wholeBytes {
			return size, nil
		}
	}
	return 0, fmt.Errorf("%q is not a size; write it like 500000, 64mb, 20gb or 96MiB", text)
}

// ParseAge reads an interval as Go (1h30m), the broker (7D; M is months) or
// ISO 8601 (PT10M30S) spells it. A number needs its unit, unless it is 0.
func ParseAge(text string) (time.Duration, error) {
	spelled := strings.TrimSpace(text)
	if spelled == "0" {
		return 0, nil
	}
	if iso := isoInterval.FindStringSubmatch(strings.ToUpper(spelled)); iso != nil {
		spelled = iso[1] + strings.ToLower(iso[2])
	} else if strings.Contains(spelled, "M") && strings.ContainsAny(spelled, "HS") {
		return 0, fmt.Errorf("%q is ambiguous: M is months, and m is minutes", text)
	}
	valid := spelled != "" && len(spelled) <= maxQuantity && intervalPart.ReplaceAllString(spelled, "") == ""
	var total int64
	for _, part := range intervalPart.FindAllStringSubmatch(spelled, maxQuantity) {
		amount, fits := scale(part[1], int64(intervalUnits[part[2]]))
		valid = valid && fits && amount <= math.MaxInt64-total
		total += amount
	}
	if !valid {
		return 0, fmt.Errorf("%q is not an interval; write it with a unit, like 500ms, 30s, 1h30m, 7D or PT10M30S", text)
	}
	return time.Duration(total), nil
}

// scale multiplies a decimal number exactly. The unit 0 is an unknown one.
func scale(number string, unit int64) (product int64, fits bool) {
	if unit == 0 || len(number) > maxQuantity {
		return 0, false
	}
	exact, _ := new(big.Rat).SetString(number)
	exact.Mul(exact, big.NewRat(unit, 1))
	whole := new(big.Int).Quo(exact.Num(), exact.Denom())
	return whole.Int64(), whole.IsInt64()
}

// ParseStart reads first, last, next, an offset, an RFC 3339 time, or an
// interval, which means that long ago.
func ParseStart(text string) (Start, error) {
	spelled := strings.TrimSpace(text)
	switch word := StartKind(strings.ToLower(spelled)); word {
	case "first":
		return Start{}, nil
	case StartLast, StartNext:
		return Start{Kind: word}, nil
	}
	if offset, err := strconv.ParseUint(spelled, 10, 63); err == nil {
		return Start{Kind: StartOffset, Offset: offset}, nil
	}
	if moment, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(spelled, " ", "T", 1))); err == nil {
		return Start{Kind: StartTime, Time: moment.UTC()}, nil
	}
	if ago, err := ParseAge(spelled); err == nil {
		return Start{Kind: StartAgo, Ago: ago}, nil
	}
	return Start{}, fmt.Errorf("%q is not a place in a stream; use first, last, next, an offset, "+
		"a time with its zone (2026-01-31T08:00:00Z) or an interval (2h, 7D)", text)
}
