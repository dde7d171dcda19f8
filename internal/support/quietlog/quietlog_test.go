package quietlog

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type output struct {
	sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.Lock()
	defer o.Unlock()
	return o.buffer.Write(p)
}

func (o *output) expect(t *testing.T, text string, want int) {
	t.Helper()
	synctest.Wait()
	o.Lock()
	defer o.Unlock()
	if got := strings.Count(o.buffer.String(), text); got != want {
		t.Errorf("%q is logged %d times, want %d", text, got, want)
	}
}

func newLogger() (log *slog.Logger, out *output, silence func()) {
	out = &output{}
	log, silence = New(slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: slog.LevelDebug})))
	return log, out, silence
}

func TestFloodIsCountedByTopic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, _ := newLogger()
		for i := range 100 {
			log.With("queue", "a").Warn("lost", "try", i)
			log.Warn("lost", "queue", "b")
			log.Debug("detail")
		}
		log.Warn("lost", "queue", "b", "vhost", "other")
		out.expect(t, "queue=a", burst)
		out.expect(t, "queue=b\n", burst)
		out.expect(t, "vhost=other", 1)
		out.expect(t, "detail", 100)

		time.Sleep(window)
		out.expect(t, "queue=a try=99 held_back=95", 1)
		out.expect(t, "held_back", 2)
		log.Warn("lost", "queue", "a")
		out.expect(t, "queue=a", burst+2)
	})
}

func TestTopicsPastTheLimitShareOneAllowance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, _ := newLogger()
		for i := range maxTopics + burst + 7 {
			log.Warn("lost", "queue", i)
		}
		out.expect(t, "lost", maxTopics+burst)
		time.Sleep(window)
		out.expect(t, "held_back=7", 1)
	})
}

func TestSilenceReportsWhatWasHeldBackAndEndsTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out, silence := newLogger()
		derived := log.With("queue", "a")
		for range burst + 3 {
			derived.Warn("lost")
		}
		silence()
		out.expect(t, "held_back=3", 1)

		derived.Error("straggler")
		log.Debug("straggler")
		silence()
		time.Sleep(2 * window)
		out.expect(t, "\n", burst+1)
	})
}
