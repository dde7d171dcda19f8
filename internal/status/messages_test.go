package status

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

func TestALoanIsListedOnceWithItsBorrowersConsumer(t *testing.T) {
	holder, borrower := member("a", 1, 0, ShardReport{Role: RoleActive}), member("b", 1, 0, ShardReport{})
	holder.Queues[0].Stuck = []Message{{Key: "own", Member: "a", Consumer: "here", ID: 1, Seconds: 6}, {Key: "lent", Member: "b", ID: 2, Seconds: 9, Deliveries: 3}}
	borrower.Queues[0].Stuck = []Message{{Key: "lent", Member: "b", Consumer: "there", ID: 2, Seconds: 5, Deliveries: 1, Borrowed: true}}
	want := []Message{{Key: "lent", Member: "b", Consumer: "there", ID: 2, Seconds: 9, Deliveries: 3}, holder.Queues[0].Stuck[0]}
	if got := Merge([]Report{holder, borrower}).Queues[0].Stuck; !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestStuckMessagesCannotFillAReport(t *testing.T) {
	long := Cut(strings.Repeat("\x00", 1<<20))
	report := Report{Queues: make([]QueueReport, 4096)}
	for i := range report.Queues {
		report.Queues[i].Stuck = slices.Repeat([]Message{{Key: long, MessageID: long, Consumer: long}}, 2*MaxStuck)
	}
	report.LimitStuck()
	if encoded, err := json.Marshal(report); err != nil || len(encoded) > 2<<20 || len(report.Queues[0].Stuck) != 1 {
		t.Errorf("the report takes %d bytes, or: %v", len(encoded), err)
	}
}
