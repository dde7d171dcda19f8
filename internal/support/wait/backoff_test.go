package wait

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	b, steady := Backoff{First: 2, Most: 7}, Backoff{First: 3}
	got := []time.Duration{b.Next(), b.Next(), b.Next(), b.Next(), steady.Next(), steady.Next()}
	b.Reset()
	if !slices.Equal(got, []time.Duration{2, 4, 7, 7, 3, 3}) || b.Next() != 2 {
		t.Errorf("got %v", got)
	}
}

func TestRetryEndsWithItsAnswerItsPatienceOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errBusy := errors.New("busy")
		run := func(ctx context.Context, busyFor, wantCalls int, want error) {
			t.Helper()
			calls := 0
			err := Retry(ctx, Backoff{First: 2 * time.Second}, 5*time.Second, func() (bool, error) {
				calls++
				if calls > busyFor {
					return false, nil
				}
				return true, errBusy
			})
			if calls != wantCalls || !errors.Is(err, want) {
				t.Errorf("%d calls gave %v", calls, err)
			}
		}
		run(t.Context(), 1, 2, nil)
		run(t.Context(), 100, 4, errBusy)
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		run(brief, 100, 1, context.DeadlineExceeded)
	})
}
