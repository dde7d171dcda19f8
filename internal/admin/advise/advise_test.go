package advise

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/routing"
)

func trafficOf(t *testing.T, line func(i int) string) *Traffic {
	var file strings.Builder
	for i := range 600 {
		file.WriteString(line(i) + "\r\n")
	}
	messages, _, err := ReadSamples(strings.NewReader("\ufeff"+file.String()), MaxMessages)
	if err != nil || len(messages) != 600 {
		t.Fatalf("%d messages, %v", len(messages), err)
	}
	return &Traffic{VHost: "/", Messages: messages}
}

func encoded(encoding string, body []byte) string {
	return fmt.Sprintf(`{"properties": {"content_encoding": %q}, "payload_encoding": "base64", "payload": %q}`, encoding, base64.StdEncoding.EncodeToString(body))
}

func TestAdvice(t *testing.T) {
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	for name, c := range map[string]struct {
		line    func(i int) string
		verdict Verdict
		key     string
	}{
		"a word, and not the whole routing key": {func(i int) string {
			return fmt.Sprintf(`{"routing_key": "order.%d.%s", "properties": []}`, i/6, []string{"made", "paid", "sent"}[i%3])
		}, Shard, "routing-key:2"},
		"an id, and not an amount or the message's id": {func(i int) string {
			return fmt.Sprintf(`{"eventId": %d, "amount": %d, "payload": {"orderId": %d}}`, i, i%300, i/3)
		}, Shard, "json:payload.orderId"},
		"a header": {func(i int) string {
			return fmt.Sprintf(`{"routing_key": "orders.v1", "properties": {"message_id": "m%d", "headers": {"order-id": %d}}}`, i, i/3)
		}, Shard, "header:order-id"},
		"a name with a dot": {func(i int) string { return fmt.Sprintf(`{"a/b": [{"order.id": %d}]}`, i/3) }, Shard, "json:/a~1b/0/order.id"},
		"gzip": {func(i int) string {
			zipped.Reset()
			zipper.Reset(&zipped)
			_, _ = fmt.Fprintf(zipper, `{"order_no": %d}`, i/3)
			_ = zipper.Close()
			return encoded("gzip", zipped.Bytes())
		}, Shard, "json:order_no"},
		"protobuf": {func(i int) string {
			return encoded("", protowire.AppendBytes([]byte{1<<3 | 2}, protowire.AppendString([]byte{3<<3 | 2}, fmt.Sprint("order-", i/3))))
		}, Shard, "protobuf:1.3"},
		"one hot tenant":  {func(i int) string { return fmt.Sprintf(`{"tenant": %d, "amount": %d}`, max(i, 539), i%100) }, PlainQueue, ""},
		"unrelated jobs":  {func(i int) string { return fmt.Sprintf(`{"job_id": %d, "state": %d}`, i, i%7) }, PlainQueue, ""},
		"an id some lack": {func(i int) string { return fmt.Sprintf(`{"v": 1, "%s": %d}`, []string{"id", "id", "x"}[i%3], i/9) }, NoKey, ""},
		"nothing":         {func(int) string { return `{}` }, NoKey, ""},
	} {
		r := Advise(Question{Queue: "orders", Shards: 8}, trafficOf(t, c.line))
		if r.Verdict != c.verdict || strings.Join(r.Key, ",") != c.key || (r.Policy != "") != (c.key != "") {
			t.Errorf("%s: %s by %q: %s", name, r.Verdict, r.Key, r.Reason)
		}
	}
}

func TestFigures(t *testing.T) {
	// Of 600, "a" has 300 and "b" 150, and the rest have no key.
	traffic := trafficOf(t, func(i int) string { return []string{`{"k":"a"}`, `{"k":"a"}`, `{"k":"b"}`, `{}`}[i%4] })
	placement := (&routing.Generation{Shards: 3}).Placement()
	busiest := 300.0 + 150/3
	if placement.Shard("a") == placement.Shard("b") {
		busiest += 150
	}
	c := Advise(Question{Queue: "q", Shards: 3}, traffic).Candidates[0]
	if c.Present != 0.75 || c.Distinct != 2 || c.Hottest != "a" || c.HottestShare != 0.5 || c.MaxSpeedUp != 2 || math.Abs(c.SpeedUp-600/busiest) > 1e-9 {
		t.Errorf("got %+v", c)
	}
}

func TestOneConsumerThatKeepsUpNeedsNoShards(t *testing.T) {
	traffic := trafficOf(t, func(i int) string { return fmt.Sprintf(`{"id": %d}`, i/3) })
	for want, lives := range map[Verdict][]Live{
		PlainQueue: {{Consumers: 1, Backlog: new(3)}, {Consumers: 1, Backlog: new(90), PerSecond: 100}},
		Shard:      {{Consumers: 1, Backlog: new(5000), PerSecond: 100}, {Consumers: 4, Backlog: new(0)}, {Consumers: 1}},
	} {
		for _, live := range lives {
			traffic.Live = &live
			if r := Advise(Question{Queue: "q", Shards: 8}, traffic); r.Verdict != want {
				t.Errorf("%+v: %s", live, r.Reason)
			}
		}
	}
}

func TestThePrintedPolicyLoadsAndStaysText(t *testing.T) {
	const queue, spec = "orders (eu): #1\x1b", "header:a\x1b+routing-key=~(\\d{1,3})"
	source, _ := routing.ParseKeySource(spec)
	r := Advise(Question{Queue: queue, Shards: 5, Key: routing.Key{source}}, trafficOf(t, func(i int) string {
		return fmt.Sprintf(`{"routing_key": "%d", "properties": {"headers": {"a\u001b": "\u001b"}}}`, i/3)
	}))
	var out strings.Builder
	if err := r.Print(&out); err != nil || strings.Contains(out.String(), "\x1b") {
		t.Fatalf("%v: %q", err, &out)
	}
	_, printed, _ := strings.Cut(out.String(), "\npolicies:\n")
	printed, _, _ = strings.Cut(printed, "\n\n")
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.AddFlags(flags)
	_ = flags.Set("policies", printed)
	cfg, err := config.Load(config.Sources{Flags: flags, Offline: true})
	if err != nil {
		t.Fatalf("%v in\n%s", err, &out)
	}
	if p := cfg.Policies.Match("/", routing.KindQueue, queue); p == nil || p.Shards != 5 || !p.Key.Equal(routing.Key{source}) {
		t.Errorf("%+v from\n%s", p, printed)
	}
}

func TestBadSamples(t *testing.T) {
	for text, want := range map[string]string{
		"": "no samples", "[]": "no samples", "{} {": "sample 2 is not JSON", "{}]": "sample 2 is not JSON", "\xff\xfe{\x00}\x00": "UTF-8", "[{}, 7]": "sample 2: it is not",
		`{"payload_encoding": "base64", "payload": "!"}`: "base64", `{"routing_key": "", "properties": {"type": {}}}`: `"type"`,
		strings.Repeat("[", 1<<20): "not JSON",
	} {
		if _, _, err := ReadSamples(strings.NewReader(text), 10); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q: %v", text, err)
		}
	}
	if messages, more, err := ReadSamples(strings.NewReader("{} [{}, {}]"), 2); len(messages) != 2 || !more || err != nil {
		t.Errorf("%d messages, %v, %v", len(messages), more, err)
	}
}

func FuzzSamples(f *testing.F) {
	f.Add(`[{"routing_key": "a.1", "properties": {"priority": 1, "timestamp": 5, "headers": {"x-death": [{"routing-keys": ["b.2"]}], "n": 1.5}}, "payload": "{\"id\": 1}"}]`)
	f.Add(`{"a": [[{"": {"~/": null}}]]} {"properties": [1], "payload": 1}`)
	f.Add(encoded("gzip", []byte("\x0a\x05\x1a\x03k-9\x10\x2a")))
	f.Fuzz(func(t *testing.T, text string) {
		messages, _, err := ReadSamples(strings.NewReader(text), 20)
		if err != nil {
			return
		}
		for _, m := range messages {
			if err := m.Parsed().Headers().Validate(); err != nil {
				t.Errorf("its headers are malformed: %v", err)
			}
		}
		for _, c := range Advise(Question{Queue: "q", Shards: 4}, &Traffic{Messages: messages}).Candidates {
			if c.Present > 1 || c.SpeedUp < 1 || c.SpeedUp > min(4, c.MaxSpeedUp)+1e-9 {
				t.Errorf("impossible figures: %+v", c)
			}
		}
	})
}
