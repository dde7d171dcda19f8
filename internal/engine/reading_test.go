package engine

import (
	"testing"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestForwarderTakesANewKey(t *testing.T) {
	source, err := routing.ParseKeySource("header:key")
	if err != nil {
		t.Fatal(err)
	}
	key, r := routing.Key{source}, &reading{queue: &Queue{vhost: &VHost{engine: &Engine{}}}, forwarder: &forwarder{}}
	r.group = consumerpool.NewGroup(consumerpool.Settings{}, r)
	inlet := &feed{key: routing.ByRoutingKey(), unit: r.group.AddUnit("inlet", 1)}
	r.followCurrent(inlet, &layout.Layout{Spec: layout.Spec{Generation: routing.Generation{Shards: 1, Key: key}}})
	if !inlet.key.Equal(key) {
		t.Errorf("the inlet is dispatched by %s", inlet.key)
	}
}
