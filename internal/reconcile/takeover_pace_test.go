package reconcile

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestQuietRealQueuesAreCountedRarelyAndBusyOnesOften(t *testing.T) {
	l := &layout.Layout{Name: "orders", Spec: layout.Spec{Inlets: []string{"orders"}, Generation: routing.Generation{ID: "g", Backend: routing.Classic, Shards: 1}}}
	for _, c := range []struct {
		queues, least, most int
		busy                bool
	}{{queues: 1, least: 120, most: 120}, {queues: 300, least: 2, most: 9}, {queues: 300, busy: true, least: 120, most: 120}} {
		v := View{Layout: l, State: &layout.State{Layouts: map[string]*layout.Layout{}}, Now: time.Unix(1, 0), Member: Member{ForwardsHere: true}}
		for i := range c.queues {
			v.State.Layouts[strconv.Itoa(i)] = l
		}
		var planner TakeOver
		looks := 0
		for end := v.Now.Add(time.Minute); v.Now.Before(end); v.Now = v.Now.Add(250 * time.Millisecond) {
			if c.busy {
				v.Forwarded++
			}
			for _, action := range planner.Step(v, nil) {
				looks++
				planner.Step(v, RealQueueCounted{CountRealQueue: action.(CountRealQueue), Consumers: 1})
			}
		}
		if looks < c.least || looks > c.most {
			t.Errorf("%+v: %d looks in a minute", c, looks)
		}
	}
}

func TestAForwarderOnALostNodeIsNoConsumerThatBypassesTheSidecars(t *testing.T) {
	for _, c := range []struct {
		others, down, apps int
		givesWay           bool
	}{{1, 1, 1, false}, {1, 0, 1, true}, {2, 1, 1, true}, {1, 1, 0, true}} {
		l := sharded("0g", routing.Quorum)
		l.Arguments = queueType(routing.QuorumQueue)
		v, planner, taken := viewOf(l), &TakeOver{}, ""
		v.ForwardsHere, v.Consumers = true, c.apps
		for range looksToBeSure {
			v.Now = v.Now.Add(time.Second)
			taken += round(planner, v, func(action Action) (Observation, error) {
				switch a := action.(type) {
				case CountRealQueue:
					return RealQueueCounted{CountRealQueue: a, Consumers: 1 + c.others}, nil
				case CountLostNodes:
					return LostNodesCounted{a, c.down}, nil
				}
				return nil, nil
			})
		}
		expect(t, fmt.Sprintf("%+v", c), strings.Contains(taken, "reshape"), c.givesWay)
	}
}

func TestAForwarderOnALostNodeDoesNotPreventATakeOver(t *testing.T) {
	for down, takesOver := range []bool{false, true} {
		l := sharded(string(routing.MarkAwaiting)+"g", routing.Plain)
		l.Arguments = queueType(routing.QuorumQueue)
		v, planner, taken := viewOf(l), &TakeOver{}, ""
		v.Consumers = 1
		for range 1 + looksToBeSure {
			v.Now = v.Now.Add(time.Second)
			taken += round(planner, v, func(action Action) (Observation, error) {
				switch a := action.(type) {
				case CountRealQueue:
					return RealQueueCounted{CountRealQueue: a, Consumers: 2, Sidecars: 1}, nil
				case CountLostNodes:
					return LostNodesCounted{a, down}, nil
				}
				return nil, nil
			})
		}
		expect(t, fmt.Sprint(down, " down"), strings.Contains(taken, "reshape"), takesOver)
	}
}
