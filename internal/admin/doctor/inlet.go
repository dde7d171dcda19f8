package doctor

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// checkInlet says how much of a queue's traffic takes the inlet, and what would end that.
// Of publishers it can only name suspects: by default the broker does not record who publishes where.
func (v *visit) checkInlet(ctx context.Context, s *subject, publishers string) error {
	inlet := s.layout.Inlet()
	if inlet == nil {
		return nil
	}
	viaInlet, err := v.rateInto(ctx, inlet.Queues)
	if err != nil || viaInlet == 0 {
		return err
	}
	total, err := v.rateInto(ctx, s.layout.Generation.ShardNames())
	if err != nil {
		return err
	}
	share := fmt.Sprintf("%.0f%% of its messages take the slower way through the inlet", math.Ceil(100*viaInlet/max(total, viaInlet)))
	line, err := v.fromLine(ctx, s)
	switch {
	case line != "":
		v.find(Warning, "inlet-share", s.name, share, "add this line to its policy on the publishers' sidecars: "+line)
	case publishers == "" || !s.straight:
		v.find(Note, "inlet-share", s.name, share, "")
	}
	// Where the broker routes, the sidecars' publishes take the inlet too.
	if publishers != "" && s.straight {
		v.find(Warning, "publisher-bypass", s.name, share+", while these publish with no sidecar: "+publishers,
			"point those that publish to this queue at a sidecar; nothing is lost meanwhile")
	}
	return err
}

func (v *visit) rateInto(ctx context.Context, queues []string) (sum float64, err error) {
	for _, queue := range queues {
		rate, err := v.api.PublishRate(ctx, v.vhost, queue)
		if err != nil {
			return 0, err
		}
		sum += rate
	}
	return sum, nil
}

// fromLine is "" unless the queue is bound to an exchange that its policy does not name.
func (v *visit) fromLine(ctx context.Context, s *subject) (string, error) {
	if s.layout.Kind != routing.KindQueue {
		return "", nil
	}
	var named, bound []string
	if s.policy != nil {
		named = s.policy.From
	}
	bindings, err := v.api.BindingsToQueue(ctx, v.vhost, s.name)
	for _, b := range bindings {
		if !strings.HasPrefix(b.Source, routing.Prefix) {
			bound = append(bound, b.Source)
		}
	}
	return status.FromLine(named, bound), err
}
