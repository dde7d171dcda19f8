package status

import (
	"encoding/json"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// mark writes the name of each text field into it.
func mark(value reflect.Value, name string) {
	switch value.Kind() {
	case reflect.String:
		value.SetString("«" + name + "»")
	case reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		mark(value.Index(0), name)
	case reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		mark(value.Elem(), name)
	case reflect.Map:
		key, element := reflect.New(value.Type().Key()).Elem(), reflect.New(value.Type().Elem()).Elem()
		mark(key, name)
		mark(element, name)
		value.Set(reflect.MakeMap(value.Type()))
		value.SetMapIndex(key, element)
	case reflect.Struct:
		for field, part := range value.Fields() {
			if field.IsExported() {
				mark(part, value.Type().Name()+"."+field.Name)
			}
		}
	default:
	}
}

// A new text in a report fails this test until it is hidden, or listed as open.
func TestOnlyNamesAreOpenToAll(t *testing.T) {
	open := []string{
		"Report.Member", "Report.Address", "Report.Version", "Problem.Code", "Problem.VHost", "Problem.Queue",
		"QueueReport.VHost", "QueueReport.Name", "QueueReport.Group", "QueueReport.Kind", "QueueReport.Order",
		"GenerationReport.ID", "GenerationReport.Backend", "GenerationReport.Key", "GenerationReport.Stream", "ShardReport.Loans", "ShardReport.Name",
		"Inflow.Exchanges", "Inflow.From", "Message.Consumer", "Message.Generation", "Message.Member", "Message.State",
	}
	var reports, before []Report
	mark(reflect.ValueOf(&reports).Elem(), "")
	mark(reflect.ValueOf(&before).Elem(), "")
	document, err := json.Marshal(MergeWithoutKeys(reports, "log in"))
	if err != nil || !reflect.DeepEqual(reports, before) {
		t.Fatalf("the reports were changed, or: %v", err)
	}
	var shown []string
	for _, match := range regexp.MustCompile(`«(.*?)»`).FindAllStringSubmatch(string(document), -1) {
		shown = append(shown, match[1])
	}
	slices.Sort(shown)
	if slices.Sort(open); !slices.Equal(slices.Compact(shown), open) {
		t.Errorf("anyone sees %q,\nwant %q", slices.Compact(shown), open)
	}
}

func TestHiddenKeysKeepTheirCountsAndAdvice(t *testing.T) {
	lagging := member("a", 1, 0, ShardReport{Role: RoleActive, Backlog: 5000})
	lagging.Problems = []Problem{{Code: "bindings-unknown", Cause: "no grant"}, {Code: "inlet-stalled", Cause: "access to topic 'ann@example.com' refused"}}
	pool := MergeWithoutKeys([]Report{
		withKeys(lagging, 100, HotKey{Key: "ann@example.com", Count: 80}, HotKey{Key: "bob@example.com", Count: 20}),
		withKeys(member("b", 1, 0, ShardReport{}), 100, HotKey{Key: "ann@example.com", Count: 100}),
	}, "log in")
	q := pool.Queues[0]
	if want := []HotKey{{Key: HiddenKey, Count: 180}, {Key: HiddenKey, Count: 20}}; !slices.Equal(q.HotKeys, want) {
		t.Errorf("the hot keys are %v", q.HotKeys)
	}
	if q.Advice.Remedy != FinerKey || !strings.Contains(q.Advice.Reason, `its key "(hidden)" is 90%`) {
		t.Errorf("the advice is %+v", q.Advice)
	}
	if pool.Hidden != "log in" || pool.Problems[0].Cause != "no grant" || pool.Problems[1].Cause != HiddenText {
		t.Errorf("the notice is %q, and the problems are %+v", pool.Hidden, pool.Problems)
	}
}
