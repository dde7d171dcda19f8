package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shardproxy/shardproxy/internal/admin/operate"
	"github.com/shardproxy/shardproxy/internal/layout"
)

const (
	defaultPeekLimit = 20
	defaultDepth     = 10000
	defaultPatience  = 15 * time.Second
)

// operating holds the flags that peek, park, pause and resume share.
type operating struct {
	pick     operate.Pick
	group    string
	patience time.Duration
	dryRun   bool
}

func (o *operating) add(cmd *cobra.Command, keyHelp, groupHelp string) {
	flags := cmd.Flags()
	flags.StringVar(&o.pick.Key, "key", "", keyHelp)
	flags.StringVar(&o.group, "group", "", groupHelp)
	flags.DurationVar(&o.patience, "patience", defaultPatience, "how long to wait for a shard in which nothing moves")
	flags.Bool("json", false, "print JSON")
	cmd.Args = cobra.ExactArgs(1)
	addConfigFlags(cmd)
}

func (o *operating) addDryRun(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "say what would happen, and change nothing")
}

func (o *operating) check(flags *pflag.FlagSet) error {
	switch key := o.pick.Key; {
	case flags.Changed("key") && key == "", flags.Changed("message-id") && o.pick.MessageID == "":
		// An unset variable in a script must not turn a command about one key into one about the whole queue.
		return usageErrorf("--key and --message-id cannot be empty")
	case len(key) > layout.MaxKeyBytes, len(o.pick.MessageID) > math.MaxUint8:
		return usageErrorf("--key can have %d bytes, and --message-id %d", layout.MaxKeyBytes, math.MaxUint8)
	case !utf8.ValidString(key + o.pick.MessageID):
		return usageErrorf("--key and --message-id must be UTF-8")
	case o.patience <= 0:
		return usageErrorf("--patience must be above 0")
	}
	return nil
}

// run gives work the queue. With oneGroup, a stream's group must be clear.
func (o *operating) run(cmd *cobra.Command, name string, oneGroup bool, work func(*operate.Queue) error) error {
	if err := o.check(cmd.Flags()); err != nil {
		return err
	}
	return withQueue(cmd, name, func(s *session) error {
		l, named := s.queue.Layout(), cmd.Flags().Changed("group")
		q := &operate.Queue{Queue: s.queue, Group: s.queue.DefaultGroupName(), Patience: o.patience}
		groups := l.StreamGroups(q.Group)
		switch {
		case named:
			q.Group = o.group
		case len(groups) == 1:
			q.Group = groups[0]
		}
		switch {
		case cmd.Name() == "resume":
			// A pause can outlast its group.
		case named && !l.HasStream():
			return layout.ErrNoGroups
		case (named || oneGroup) && len(l.Groups) > 0 && !slices.Contains(groups, q.Group):
			return fmt.Errorf("the group %q has not read %q; give --group one of %q", q.Group, name, groups)
		}
		defer q.Close()
		return work(q)
	})
}

const groupToRead = "on a stream, the `NAME` of the group (default: the only one, or the policy's)"

func newPeekCommand() *cobra.Command {
	var o operating
	cmd := &cobra.Command{
		Use:   "peek NAME",
		Short: "Show a queue's waiting messages with their keys, and change nothing",
		Long: `Show the oldest messages of each shard, or those of one key. Sidecars tell what they have read ahead,
and the command reads the shards that no sidecar does. Apps see no flag, count or order changed by that.`,
		Example: `  shardproxy peek orders --broker amqp://user:pass@rabbit:5672/
  shardproxy peek orders --key 1042 --json --config shardproxy.yaml`,
	}
	limit := cmd.Flags().Int("limit", defaultPeekLimit, "the `NUMBER` of messages to list")
	depth := addSearchFlags(cmd, &o)
	o.add(cmd, "only messages of this `KEY`", groupToRead)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *limit < 1 || *limit > operate.MaxLimit || *depth < 1 {
			return usageErrorf("--limit must be from 1 to %d, and --depth above 0", operate.MaxLimit)
		}
		return o.run(cmd, args[0], true, func(q *operate.Queue) error {
			look, err := q.Peek(cmd.Context(), o.pick, *limit, *depth)
			if err != nil {
				return err
			}
			return report(cmd, look, func(t *statusText) { t.look(&look) })
		})
	}
	return cmd
}

func addSearchFlags(cmd *cobra.Command, o *operating) (depth *int) {
	cmd.Flags().StringVar(&o.pick.MessageID, "message-id", "", "only the message with this `ID` in its properties")
	return cmd.Flags().Int("depth", defaultDepth, "the `NUMBER` of messages to search in each shard, as far as memory allows")
}

func newParkCommand() *cobra.Command {
	var o operating
	cmd := &cobra.Command{
		Use:   "park NAME",
		Short: "Move a stuck message, or one key's backlog, to the parking queue",
		Long: `Move messages out of the way; shardproxy dlq replay brings them back in order.
With no flag, park the one message that apps have held, or handed back, for longest. With --key, park all
that the queue holds of that key. An app that holds a parked message may still ack it, which does nothing.`,
		Example: `  shardproxy park orders --dry-run --broker amqp://user:pass@rabbit:5672/
  shardproxy park orders --message-id 7f3a --config shardproxy.yaml
  shardproxy park orders --key 1042 --config shardproxy.yaml`,
	}
	first := cmd.Flags().Bool("first", false, "with --key, only its oldest message")
	depth := addSearchFlags(cmd, &o)
	o.addDryRun(cmd)
	o.add(cmd, "the backlog of this `KEY`", groupToRead)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *depth < 1 || *first && o.pick.Key == "" {
			return usageErrorf("--depth must be above 0, and --first needs --key")
		}
		return o.run(cmd, args[0], true, func(q *operate.Queue) error {
			if o.pick.Key != "" && o.pick.MessageID == "" && !*first {
				return parkBacklog(cmd, q, &o)
			}
			return parkOne(cmd, q, &o, *depth)
		})
	}
	return cmd
}

func parkBacklog(cmd *cobra.Command, q *operate.Queue, o *operating) error {
	parking, err := q.ParkBacklog(cmd.Context(), o.pick.Key, o.dryRun)
	if err != nil {
		return fmt.Errorf("%w; `shardproxy dlq list` shows what was parked", err)
	}
	if err := report(cmd, parking, func(t *statusText) { t.parking(q.Name, &parking) }); err != nil {
		return err
	}
	if !o.dryRun && (len(parking.Limited()) > 0 || parking.Inlet > 0) {
		return errors.New("more messages of the key may wait where the command could not reach; pause the key, and run it again later")
	}
	return nil
}

func parkOne(cmd *cobra.Command, q *operate.Queue, o *operating, depth int) error {
	parking, err := q.ParkOne(cmd.Context(), o.pick, depth, o.dryRun)
	if err == nil {
		err = report(cmd, parking, func(t *statusText) { t.parking(q.Name, &parking) })
	}
	switch {
	case err != nil || parking.Parked > 0:
		return err
	case o.pick == operate.Pick{}:
		return errors.New("no app has held a message for a second, or handed one back; choose one with --message-id or --key")
	}
	return errors.New("no such message was found")
}

func newPauseCommand() *cobra.Command {
	return pausingCommand((*operate.Queue).Pause, &cobra.Command{
		Use:   "pause NAME",
		Short: "Stop a queue's deliveries, or one key's, on all sidecars",
		Long: `Stop deliveries until shardproxy resume, through restarts and layout changes. Publishing goes on, and apps
keep what they hold. The command exits with 1 when somebody may still deliver; the pause then holds for the rest.`,
		Example: `  shardproxy pause orders --broker amqp://user:pass@rabbit:5672/
  shardproxy pause orders --key 1042 --config shardproxy.yaml`,
	})
}

func newResumeCommand() *cobra.Command {
	return pausingCommand((*operate.Queue).Resume, &cobra.Command{
		Use:     "resume NAME",
		Short:   "End a pause",
		Long:    "End the pause that has the same --key and --group. Others stay, and are listed.",
		Example: `  shardproxy resume orders --key 1042 --broker amqp://user:pass@rabbit:5672/`,
	})
}

type pauseOrResume = func(q *operate.Queue, ctx context.Context, key string, group *string, dryRun bool) (operate.Pausing, error)

func pausingCommand(act pauseOrResume, cmd *cobra.Command) *cobra.Command {
	var o operating
	o.addDryRun(cmd)
	o.add(cmd, "only messages of this `KEY`", "on a stream, only the group of this `NAME`")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var group *string
		if cmd.Flags().Changed("group") {
			group = &o.group
		}
		return o.run(cmd, args[0], false, func(q *operate.Queue) error {
			done, err := act(q, cmd.Context(), o.pick.Key, group, o.dryRun)
			if err == nil {
				err = report(cmd, done, func(t *statusText) { t.pausing(q.Name, &done) })
			}
			if err == nil && len(done.Doubts) > 0 {
				return errors.New("the pause does not hold everywhere: " + strings.Join(done.Doubts, "; "))
			}
			return err
		})
	}
	return cmd
}
