package migration

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/support/display"
)

const (
	pollInterval  = 500 * time.Millisecond
	sampleTimeout = 5 * time.Second
	// stallTime is how long a change must stand still before causes are named.
	stallTime = 2 * time.Second
	// lineInterval keeps a long change from filling a log.
	lineInterval = 5 * time.Second
	barWidth     = 24
	eraseLine    = "\r\x1b[K"
)

// sample is the old generations at one moment. A stream's shards count once for each group.
type sample struct {
	remaining  int64
	shards     int
	unfinished []string
	blockers   []string
}

func (s *sample) add(shard string, drained bool, messages int64) {
	s.shards++
	if !drained {
		s.remaining, s.unfinished = s.remaining+max(0, messages), append(s.unfinished, shard)
	}
}

// progress is a sample in the light of those before it.
type progress struct {
	sample
	at    time.Time
	total int64
	// estimate is the time left, or 0 when there is no telling.
	estimate time.Duration
}

// meter turns samples into progress.
type meter struct {
	last             progress
	peakAt, changeAt time.Time
}

func (m *meter) observe(s sample, now time.Time) progress {
	if m.changeAt.IsZero() || s.remaining < m.last.remaining || len(s.unfinished) != len(m.last.unfinished) {
		m.changeAt = now
	}
	if m.peakAt.IsZero() || s.remaining > m.last.total {
		m.peakAt = now
	}
	p := progress{sample: s, at: now, total: max(m.last.total, s.remaining)}
	switch done := p.total - s.remaining; {
	case now.Sub(m.changeAt) < stallTime:
		p.blockers = nil
		if done > 0 {
			p.estimate = time.Duration(float64(now.Sub(m.peakAt)) * float64(s.remaining) / float64(done))
		}
	case len(p.blockers) == 0 && len(s.unfinished) > 0:
		p.blockers = []string{fmt.Sprintf("consumers to ack the last messages of %s; --admin shows what the sidecars know",
			strings.Join(abridged(s.unfinished), ", "))}
	}
	m.last = p
	return p
}

func (p *progress) String() string {
	text := fmt.Sprintf("%d messages left, %d of %d shards drained", p.remaining, p.shards-len(p.unfinished), p.shards)
	if p.estimate > 0 {
		text += fmt.Sprintf(", about %s", (p.estimate + time.Second - 1).Truncate(time.Second))
	}
	return text
}

func (p *progress) bar() string {
	filled := barWidth * (p.shards - len(p.unfinished)) / max(1, p.shards)
	if p.total > 0 {
		filled = int(barWidth * (p.total - p.remaining) / p.total)
	}
	return "[" + strings.Repeat("#", filled) + strings.Repeat("-", barWidth-filled) + "]"
}

// screen shows progress. A reader that has gone away must not stop a change,
// so errors in writing are ignored.
type screen struct {
	out      io.Writer
	terminal bool

	barShown bool
	line     string
	lineAt   time.Time
	// causes are the blockers last named, without their figures.
	causes []string
}

func (s *screen) say(format string, args ...any) {
	s.clear()
	_, _ = fmt.Fprintln(s.out, display.Text(fmt.Sprintf(format, args...)))
}

func (s *screen) clear() {
	if s.barShown {
		_, _ = io.WriteString(s.out, eraseLine)
		s.barShown = false
	}
}

func (s *screen) show(p progress) {
	s.waitingFor(p.blockers)
	switch line := p.String(); {
	case s.terminal:
		_, _ = io.WriteString(s.out, eraseLine+p.bar()+" "+line)
		s.barShown = true
	case line != s.line && p.at.Sub(s.lineAt) >= lineInterval:
		s.line, s.lineAt = line, p.at
		s.say("Draining: %s", line)
	}
}

// waitingFor names each blocker once, however its counts and times go on.
func (s *screen) waitingFor(blockers []string) {
	var causes []string
	for _, blocker := range blockers {
		cause := strings.Join(strings.FieldsFunc(blocker, func(r rune) bool { return '0' <= r && r <= '9' }), "")
		if !slices.Contains(s.causes, cause) && !slices.Contains(causes, cause) {
			s.say("Waiting: %s", blocker)
		}
		causes = append(causes, cause)
	}
	s.causes = causes
}
