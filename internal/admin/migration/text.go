package migration

import (
	"fmt"
	"io"
	"strings"

	"github.com/shardproxy/shardproxy/internal/support/display"
)

// namesShown is how many names of a list the text has room for.
const namesShown = 6

func (s Shape) String() string {
	switch traits := s.Backend.Traits(); {
	case traits.RealQueue:
		return "one ordinary queue"
	case traits.Plugin:
		return fmt.Sprintf("%d queues of the sharding plugin", s.Shards)
	}
	text := fmt.Sprintf("%d %s shards by %s", s.Shards, s.Backend, s.Key)
	if len(s.Weights) > 0 {
		text += fmt.Sprintf(" with weights %v", s.Weights)
	}
	if s.Stream != "" {
		text += fmt.Sprintf(" in super stream %q", s.Stream)
	}
	return text
}

// Print writes the plan for a person to read.
func (p *Plan) Print(out io.Writer) error {
	lines := []string{fmt.Sprintf("Queue %q in vhost %q", p.Queue, p.VHost)}
	add := func(label string, items ...string) {
		for _, item := range items {
			lines, label = append(lines, display.Text(fmt.Sprintf("  %-8s %s", label, item))), ""
		}
	}
	if p.Action == ActionNone || p.Action == ActionAmend || p.Action == ActionAbandon {
		add("stays", p.To.String())
	} else {
		add("from", p.From.String())
		add("to", p.To.String())
		add("backlog", fmt.Sprintf("%d messages to drain, and those that sidecars hold", p.Backlog))
	}
	switch p.Action {
	case ActionFollow, ActionForce:
		add("state", "this change is already under way")
	case ActionSupersede:
		add("state", "this replaces the change that is under way")
	case ActionCancel:
		add("state", "this undoes the change that is under way")
	case ActionAbandon:
		add("state", "this calls off a change whose shards are still being made")
	default:
	}
	add("makes", abridged(p.Made)...)
	add("removes", abridged(p.Removed)...)
	add("keeps", abridged(p.Kept)...)
	var grants []string
	for _, grant := range p.Grants {
		grants = append(grants, fmt.Sprintf("%s: %s on %s", grant.Account, strings.Join(grant.Rights, ", "), grant.Pattern))
	}
	add("grants", grants...)
	add("meaning", p.Meaning...)
	_, err := fmt.Fprintln(out, strings.Join(lines, "\n"))
	return err
}

func abridged(names []string) []string {
	if len(names) <= namesShown {
		return names
	}
	return append(names[:namesShown-1:namesShown-1], fmt.Sprintf("and %d more", len(names)-namesShown+1))
}
