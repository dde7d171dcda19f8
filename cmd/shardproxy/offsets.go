package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/offsets"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// offsetsTimeout ends a command that an alarm or a missing replica holds up.
const offsetsTimeout = 2 * time.Minute

func newOffsetsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "offsets",
		Short: "Show or reset where a stream's groups stand",
		Example: `  shardproxy offsets show orders --broker amqp://user:pass@rabbit:5672/
  shardproxy offsets reset orders --group audit --to 2h --dry-run --config shardproxy.yaml
  shardproxy offsets forget orders --group audit --config shardproxy.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().Bool("json", false, "print JSON")
	addConfigFlags(cmd)
	cmd.AddCommand(newOffsetsShowCommand(), newOffsetsResetCommand(), newOffsetsForgetCommand())
	return cmd
}

// groupCommand gives a command the flag --group, and checks what it names.
func groupCommand(cmd *cobra.Command, help string, work func(ctx context.Context, group offsets.Group) error) *cobra.Command {
	named := cmd.Flags().String("group", "", help)
	cmd.Args = cobra.ExactArgs(1)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return withQueue(cmd, args[0], func(s *session) error {
			l, group := s.queue.Layout(), s.queue.DefaultGroupName()
			groups := l.StreamGroups(group)
			if cmd.Flags().Changed("group") {
				group = *named
			}
			if len(l.Streams()) == 0 {
				return layout.ErrNoGroups
			}
			if !slices.Contains(groups, group) && (cmd.Flags().Changed("group") || cmd.Name() != "show") {
				return fmt.Errorf("the group %q has not read %q; give --group one of %q", group, args[0], groups)
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), offsetsTimeout)
			defer cancel()
			return work(ctx, offsets.Group{Queue: s.queue.Queue, Name: group})
		})
	}
	return cmd
}

// partitionOffsets is where one group stands in one partition.
type partitionOffsets struct {
	Group     string    `json:"group"`
	Partition string    `json:"partition"`
	First     uint64    `json:"first"`
	Next      uint64    `json:"next"`
	End       uint64    `json:"end"`
	Lag       uint64    `json:"lag"`
	NextTime  time.Time `json:"next_time,omitzero"`
}

type offsetsTable struct {
	Partitions []partitionOffsets `json:"partitions"`
}

func (o *offsetsTable) add(group string, places []offsets.Place) {
	for _, p := range places {
		o.Partitions = append(o.Partitions, partitionOffsets{
			Group: group, Partition: p.Partition, First: p.First, Next: p.Next, End: p.End, Lag: uint64(p.Messages), NextTime: p.NextTime.UTC(),
		})
	}
}

func (o *offsetsTable) write(t *statusText) {
	t.row("GROUP", "PARTITION", "FIRST", "NEXT", "END", "LAG", "NEXT WRITTEN")
	for _, p := range o.Partitions {
		t.row(fmt.Sprintf("%q", p.Group), p.Partition, p.First, p.Next, p.End, p.Lag, timeCell(p.NextTime))
	}
}

func newOffsetsShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show NAME", Short: "Show each group's saved position and lag in each partition"}
	return groupCommand(cmd, "only the group of this `NAME`", func(ctx context.Context, only offsets.Group) error {
		var table offsetsTable
		for _, group := range only.Queue.Layout().StreamGroups(only.Name) {
			if cmd.Flags().Changed("group") && group != only.Name {
				continue
			}
			places, err := offsets.Group{Queue: only.Queue, Name: group}.Places(ctx)
			if err != nil {
				return err
			}
			table.add(group, places)
		}
		return report(cmd, table, table.write)
	})
}

func newOffsetsResetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reset NAME --to PLACE",
		Short: "Move a group back to replay history, or forward to skip it",
		Long:  "Move a group in every partition. Running consumers finish what they hold, and go on from the new place.",
	}
	to := cmd.Flags().String("to", "", "`PLACE`: first, last, next, an offset, a time (2026-01-31T08:00:00Z) or an interval back from now (2h)")
	dryRun := cmd.Flags().Bool("dry-run", false, "show where the group would stand, and change nothing")
	_ = cmd.MarkFlagRequired("to")
	return groupCommand(cmd, "`NAME` of the group (default: the policy's)", func(ctx context.Context, group offsets.Group) error {
		start, err := routing.ParseStart(*to)
		if err != nil {
			return usageError{err}
		}
		places, err := group.Reset(ctx, start, *dryRun)
		if err != nil {
			return err
		}
		var table offsetsTable
		table.add(group.Name, places)
		return report(cmd, table, func(t *statusText) {
			table.write(t)
			if *dryRun {
				t.row(dryRunLine)
			}
		})
	})
}

func newOffsetsForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget NAME --group GROUP",
		Short: "Stop waiting for a group that nobody uses any more",
		Long:  "Layout changes no longer wait for the group, and status no longer shows it. A group with consumers comes back at once.",
	}
	groupCommand(cmd, "`NAME` of the group", func(ctx context.Context, group offsets.Group) error {
		if err := group.Forget(ctx); err != nil {
			return err
		}
		return report(cmd, map[string]string{"forgotten": group.Name}, func(t *statusText) { t.linef("Forgot the group %q.", group.Name) })
	})
	_ = cmd.MarkFlagRequired("group")
	return cmd
}
