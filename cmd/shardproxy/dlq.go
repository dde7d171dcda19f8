package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/dlq"
)

const defaultListLimit = 100

func newDLQCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dlq",
		Short: "List, show, replay or purge a queue's parked messages",
		Long: `A message is parked when it has failed max_deliveries times and no dead-letter exchange takes it,
when it is a stream record that cannot be decoded, or by shardproxy park.`,
		Example: `  shardproxy dlq list orders --broker amqp://user:pass@rabbit:5672/
  shardproxy dlq show orders 1 --config shardproxy.yaml
  shardproxy dlq replay orders --key 1042 --config shardproxy.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().Bool("json", false, "print JSON")
	addConfigFlags(cmd)
	cmd.AddCommand(newDLQListCommand(), newDLQShowCommand(), newDLQReplayCommand(), newDLQPurgeCommand())
	return cmd
}

// report prints a value as JSON when --json asks for that, and else as text.
func report(cmd *cobra.Command, value any, text func(*statusText)) error {
	if asJSON, _ := cmd.Flags().GetBool("json"); asJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	return printTable(cmd.OutOrStdout(), text)
}

func withLot(cmd *cobra.Command, name string, work func(dlq.Lot) error) error {
	return withVHost(cmd, name, func(s *session) error {
		return work(dlq.Lot{Dialer: s.vhost.Dialer, VHost: s.vhost, Queue: name})
	})
}

// pickingCommand gives a command the flags that choose messages.
func pickingCommand(cmd *cobra.Command, limit uint32, work func(dlq.Lot, dlq.Pick) error) *cobra.Command {
	flags := cmd.Flags()
	key := flags.String("key", "", "only messages of this `KEY`")
	flags.Uint32Var(&limit, "limit", limit, "only the oldest `NUMBER` of them; 0 is all")
	undecodable := flags.Bool("undecodable", false, "only stream records that cannot be decoded")
	cmd.Args = cobra.ExactArgs(1)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pick := dlq.Pick{Limit: int(limit), Undecodable: *undecodable}
		if flags.Changed("key") {
			pick.Key = key
		}
		return withLot(cmd, args[0], func(lot dlq.Lot) error { return work(lot, pick) })
	}
	return cmd
}

func newDLQListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list NAME", Short: "List parked messages, oldest first, and leave them parked"}
	return pickingCommand(cmd, defaultListLimit, func(lot dlq.Lot, pick dlq.Pick) (err error) {
		listing := parkedListing{Messages: []dlq.Summary{}}
		listing.Outcome, err = lot.List(cmd.Context(), pick, func(e *dlq.Entry) { listing.Messages = append(listing.Messages, e.Summary) })
		if err != nil {
			return err
		}
		return report(cmd, listing, listing.write)
	})
}

func newDLQShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show NAME NUMBER",
		Short: "Show one parked message in full, by its number in the list",
		Args:  cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			number, err := strconv.Atoi(args[1])
			if err != nil || number < 1 {
				return usageErrorf("%q is not a number from 1 up", args[1])
			}
			return withLot(cmd, args[0], func(lot dlq.Lot) error {
				var shown parkedMessage
				outcome, err := lot.List(cmd.Context(), dlq.Pick{Number: number}, func(e *dlq.Entry) { shown = describeParked(lot, e) })
				if err != nil {
					return err
				}
				if outcome.Done == 0 {
					return fmt.Errorf("there is no message %d; %d are parked", number, outcome.Parked)
				}
				return report(cmd, shown, shown.write)
			})
		},
	}
}

func newDLQReplayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replay NAME",
		Short: "Send parked messages to the queue again",
		Long: `Send parked messages through the queue's hash again, each with a fresh count of deliveries.
A message stays parked until the broker has confirmed its copy, so an interruption can repeat some but loses none.`,
	}
	return pickingCommand(cmd, 0, func(lot dlq.Lot, pick dlq.Pick) error {
		outcome, err := lot.Replay(cmd.Context(), pick)
		return reportRemoval(cmd, "Replayed", outcome, err)
	})
}

func newDLQPurgeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "purge NAME", Short: "Delete parked messages for good"}
	addYesFlag(cmd)
	return pickingCommand(cmd, 0, func(lot dlq.Lot, pick dlq.Pick) error {
		if err := confirm(cmd, fmt.Sprintf("Delete %s of %q for good?", describePick(pick), lot.Queue)); err != nil {
			return err
		}
		outcome, err := lot.Purge(cmd.Context(), pick)
		return reportRemoval(cmd, "Deleted", outcome, err)
	})
}

func describePick(pick dlq.Pick) string {
	if pick == (dlq.Pick{}) {
		return "ALL parked messages"
	}
	return "the chosen parked messages"
}

func reportRemoval(cmd *cobra.Command, verb string, outcome dlq.Outcome, err error) error {
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	if err != nil {
		return fmt.Errorf("%w; %d messages were %s, and the rest stay parked", err, outcome.Done, strings.ToLower(verb))
	}
	return report(cmd, outcome, func(t *statusText) { writeOutcome(t, verb, outcome) })
}

func addYesFlag(cmd *cobra.Command) { cmd.Flags().Bool("yes", false, "do not ask first") }

// confirm asks on a terminal, and elsewhere insists on --yes.
func confirm(cmd *cobra.Command, question string) error {
	if yes, _ := cmd.Flags().GetBool("yes"); yes {
		return nil
	}
	if in, isFile := cmd.InOrStdin().(io.Writer); !isFile || !isTerminal(in) || !isTerminal(cmd.ErrOrStderr()) {
		return usageErrorf("this cannot be undone, and there is no terminal to ask on; add --yes")
	}
	cmd.PrintErr(question, " [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n')
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-cmd.Context().Done():
	}
	return errors.New("nothing was changed")
}
