package rig_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestUserHasOnlyTheGivenRights(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	channel := rig.Channel(t, rig.Dial(t, vhost.URLAs(vhost.NewUser(t, "^mine$", "", ""))))
	_, err := channel.QueueDeclare("mine", true, false, false, false, nil)
	rig.Check(t, "declare", err)
	if _, err := channel.QueueDeclare("other", true, false, false, false, nil); err == nil {
		t.Error("the user declared a queue outside the pattern")
	}
}

func TestVHostEndsWithItsStep(t *testing.T) {
	broker := rig.Shared(t)
	var name string
	rig.Step(t, func(t rig.T) {
		vhost := broker.NewNamedVHost(t, "/"+broker.NewVHost(t).Name)
		name = vhost.Name
		vhost.Dial(t)
	})
	if _, err := broker.Management.GetVhost(name); err == nil {
		t.Errorf("vhost %q is still there", name)
	}
}
