package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/support/buildinfo"
	"github.com/shardproxy/shardproxy/routing"
)

func runLine(t *testing.T, root *cobra.Command, line string) (output string, code int) {
	var out bytes.Buffer
	root.SetOut(&out)
	root.SetErr(&out)
	code = execute(t.Context(), root, strings.Split(line, " "))
	return out.String(), code
}

func TestCommandLines(t *testing.T) {
	const sample = " --offline --config=../../internal/config/testdata/sample.yaml"
	for _, c := range []struct {
		line string
		code int
		want string
	}{
		{"version", 0, "shardproxy " + buildinfo.Version()},
		{"--help", 0, "shardproxy run --broker"},
		{"completion bash", 0, "__start_shardproxy"},
		{"__complete route --backend q", 0, "quorum\n"},
		{"route sharding_exchange abc" + sample, 0, `key "abc" lands on shard 0`},
		{"route sharding_exchange --vhost=mirror" + sample, 0, `it is for vhost "/mirror", not "mirror"; in a URL`},
		{"route orders --kind=exchange" + sample, 0, "it is for queues, not exchanges"},
		{"route orders.dlq --queue=orders --order=none --max_deliveries=2", 0, "relayed untouched"},
		{"route \x1b[2J \x1b --exchange=\x1b --key=header:\x1b", 0, `"\x1b[2J"`},
		{"route \x1b \x1b --exchange=\x1b --key=header:\x1b", 0, `header:\x1b`},
		{`route q --queue=q --key=header:id,routing-key:2 --sample={"routing_key":"order.abc.paid"}`, 0,
			"sample 1 has key \"abc\", which lands on shard 1\n    header:id finds nothing\n    routing-key:2 finds \"abc\"\n"},
		{`route q --queue=q --key=json:/id --sample={"id":"\u001b"} --json`, 0, `"source": "json:/id"`},
		{`route q --queue=q --key=json:id --sample={"no":1}`, 0, "sample 1 has no key"},
		{"route q --sample={", exitUsage, "sample 1 is not JSON"},
		{"route q --queue=q --key=header:a+heder:b", exitUsage, "joins something that is not a key source"},
		{`advise q --key=json:no --sample={"no":1}{"no":2}`, 0, "key: ['json:no']"},
		{"advise q --sample=absent.json", exitUsage, "absent.json"},
		{"advise q --shards=0", exitUsage, "--shards is from 1"},
		{"advise q --broker=amqp://me:hunter2@127.0.0.1/ --management=off", exitFailure, "give --management, or --sample"},
		{"route q --config=\x1b", exitUsage, `open \x1b`},
		{"route", exitUsage, "See 'shardproxy route --help'"},
		{"rout", exitUsage, "Did you mean"},
		{"route q --kind=topic", exitUsage, "queue or exchange"},
		{"route q --shard=2", exitUsage, "did you mean --shards?"},
		{"route q -broker-password=hunter2", exitUsage, "-broker-password"},
		{"amqp://u:hunter2@h", exitUsage, "amqp://***@h"},
	} {
		output, code := runLine(t, newRootCommand(), c.line)
		if code != c.code || !strings.Contains(output, c.want) || strings.Contains(output, "\x1b") || strings.Contains(output, "hunter2") {
			t.Errorf("%q: exit %d, %q", c.line, code, output)
		}
	}
}

func TestRouteAsJSON(t *testing.T) {
	output, _ := runLine(t, newRootCommand(), "route orders abcd --queue=orders --key=header:id --json")
	var report routeReport
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		t.Fatal(err, output)
	}
	if !report.Sharded || report.Layout.Shards != 8 || *report.Keys[0].Shard != 4 || report.Policies[0].Outcome != routing.Chosen {
		t.Error(output)
	}
}

func TestACommandsOwnFlagIsNotASetting(t *testing.T) {
	cmd := &cobra.Command{Use: "own", RunE: func(cmd *cobra.Command, _ []string) error {
		if _, err := loadConfig(cmd); err != nil {
			return err
		}
		return errors.New("got " + cmd.Flag("shards").Value.String())
	}}
	addConfigFlags(cmd)
	cmd.Flags().Int("shards", 0, "")
	root := newRootCommand()
	root.AddCommand(cmd)
	if output, code := runLine(t, root, "own --broker=amqp://h --shards=4"); code != exitFailure || output != "shardproxy: got 4\n" {
		t.Errorf("exit %d, %q", code, output)
	}
}
