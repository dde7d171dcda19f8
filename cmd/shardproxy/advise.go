package main

import (
	"cmp"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/advise"
	"github.com/shardproxy/shardproxy/routing"
)

// adviseFlags is the command line of advise.
type adviseFlags struct {
	sample           string
	keys             []string
	shards, messages int
	duration         time.Duration
	asJSON           bool
}

func newAdviseCommand() *cobra.Command {
	var f adviseFlags
	cmd := &cobra.Command{
		Use:   "advise QUEUE",
		Short: "Find a key in a queue's traffic, and say whether sharding would help",
		Long: `List the candidate keys in a queue's traffic with the speed-up that each allows, and end with a policy
and its grants, or say that one plain queue would do.

It never reads the queue. It binds a temporary queue of its own beside it, and looks at the copies
of new messages that arrive there. With --sample it reads a file, and needs no broker.`,
		Example: `  shardproxy advise orders --broker amqp://user:pass@rabbit:5672/ --duration 1m
  shardproxy advise orders --sample orders.json --key header:tenant+json:id --shards 16`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0]) },
	}
	cmd.Flags().StringVar(&f.sample, "sample", "", sampleHelp)
	cmd.Flags().StringArrayVar(&f.keys, "key", nil, "`SOURCE` to rate and to put in the policy; of several, the first present")
	cmd.Flags().IntVar(&f.shards, "shards", routing.DefaultShards, "`NUMBER` of shards for the speed-up and the policy")
	cmd.Flags().IntVar(&f.messages, "messages", 10_000, "stop at this `NUMBER` of messages")
	cmd.Flags().DurationVar(&f.duration, "duration", 30*time.Second, "stop watching after this `INTERVAL`")
	cmd.Flags().BoolVar(&f.asJSON, "json", false, "print JSON")
	addConfigFlags(cmd)
	return cmd
}

func (f *adviseFlags) question(queue string) (advise.Question, error) {
	q := advise.Question{Queue: queue, Shards: f.shards}
	switch {
	case routing.IsReserved(queue):
		return q, usageErrorf("%q cannot be sharded: the name belongs to the broker, the sharding plugin or shardproxy", queue)
	case f.shards < 1 || f.shards > routing.MaxShards:
		return q, usageErrorf("--shards is from 1 to %d", routing.MaxShards)
	case f.messages < 1 || f.messages > advise.MaxMessages:
		return q, usageErrorf("--messages is from 1 to %d", advise.MaxMessages)
	case f.duration <= 0:
		return q, usageErrorf("--duration must be more than 0")
	}
	for _, list := range f.keys {
		for _, spec := range routing.SplitKeySources(list) {
			source, err := routing.ParseKeySource(spec)
			if err != nil {
				return q, usageErrorf("--key: %w", err)
			}
			q.Key = append(q.Key, source)
		}
	}
	return q, nil
}

func (f *adviseFlags) run(cmd *cobra.Command, queue string) error {
	question, err := f.question(queue)
	if err != nil {
		return err
	}
	gather := f.watch
	if f.sample != "" {
		gather = f.read
	}
	traffic, err := gather(cmd, queue)
	if err != nil {
		return err
	}
	report := advise.Advise(question, traffic)
	if f.asJSON {
		return printJSON(cmd.OutOrStdout(), report)
	}
	return report.Print(cmd.OutOrStdout())
}

func (f *adviseFlags) watch(cmd *cobra.Command, queue string) (*advise.Traffic, error) {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return nil, err
	}
	return advise.Watch(cmd.Context(), cfg, queue, advise.Watching{Messages: f.messages, Duration: f.duration, Started: func() {
		cmd.PrintErrf("Watching for %s, or until %d messages have come.\n", f.duration, f.messages)
	}})
}

func (f *adviseFlags) read(cmd *cobra.Command, _ string) (*advise.Traffic, error) {
	cfg, err := loadOfflineConfig(cmd)
	if err != nil {
		return nil, err
	}
	messages, more, err := readSamples(cmd, f.sample, f.messages)
	traffic := &advise.Traffic{VHost: "/", Messages: messages}
	if len(cfg.Brokers) > 0 {
		traffic.VHost = cmp.Or(cfg.Brokers[0].VHost, "/")
	}
	if more {
		traffic.Notes = []string{"The file has more messages than were read; raise --messages."}
	}
	return traffic, err
}
