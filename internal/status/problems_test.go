package status

import (
	"fmt"
	"log/slog"
	"slices"
	"testing"
)

func TestCommonProblemHidesNoOther(t *testing.T) {
	problems := Problems{Logger: slog.New(slog.DiscardHandler)}
	shows := func(code, queue string) bool {
		return slices.ContainsFunc(problems.List(), func(p Problem) bool { return p.Code == code && p.Queue == queue })
	}
	problems.Raise(Problem{Code: ReaderFailing, Queue: "earlier"})
	for i := range 1000 {
		problems.Raise(Problem{Code: NotSharded, Queue: fmt.Sprint("reply-", i)})
	}
	problems.Raise(Problem{Code: InletStalled, Queue: "later"})
	if !shows(ReaderFailing, "earlier") || !shows(InletStalled, "later") || !shows(NotSharded, "reply-999") {
		t.Errorf("the problems are %v", problems.List())
	}
	if kept := len(problems.List()); kept != maxProblemsPerCode+2 {
		t.Errorf("%d problems are kept", kept)
	}
}
