package sharded

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// FitKey returns the key to put in the control log. A version 2 source there stops every sidecar
// of the first release. So while one runs, the key is stored as version 1, or is refused.
func (v *VHost) FitKey(ctx context.Context, key routing.Key) (routing.Key, error) {
	older, possible := key.AsV1()
	if possible && older.Equal(key) {
		return key, nil
	}
	found, err := v.HasOlderSidecars(ctx)
	switch {
	case err != nil || !found:
		return key, err
	case !possible:
		return nil, &Refusal{
			Summary: "sidecars of the first release still run in this vhost, and cannot read this kind of key: upgrade them first",
			Detail:  fmt.Sprintf("the key is %q", key),
		}
	}
	v.Logger.Warn("sidecars of the first release still run, so this key reads neither gzip bodies nor x-death",
		"vhost", v.Name, "key", key.String(), "remedy", "once all are upgraded, run `shardproxy reshard NAME --key KEY`")
	return older, nil
}

// FitPolicy returns a copy of the policy, whose key and stream filter have been through FitKey.
func (v *VHost) FitPolicy(ctx context.Context, policy routing.Policy) (_ *routing.Policy, err error) {
	policy.Key, err = v.FitKey(ctx, policy.Key)
	if err == nil {
		policy.Stream.Filter, err = v.FitKey(ctx, policy.Stream.Filter)
	}
	return &policy, err
}

// HasOlderSidecars asks three witnesses, as none sees all. Gossip knows the sidecars that consume, but a
// command has no gossip. The log knows those that publish. The management API knows idle ones too, some seconds late.
func (v *VHost) HasOlderSidecars(ctx context.Context) (bool, error) {
	if v.Peers.HasOlderPeers() {
		return true, nil
	}
	writers := slices.DeleteFunc(slices.Clone(v.Log.State().Writers), func(writer string) bool {
		return strings.HasSuffix(writer, layout.KeysV2Suffix)
	})
	dead, err := v.DeadWriters(ctx, writers)
	if err != nil || len(dead) < len(writers) {
		return err == nil, err
	}
	api := v.Management.IfReachable(ctx)
	if api == nil {
		return false, nil
	}
	// A broker that keeps no statistics may refuse this, which must not stop a queue's first use.
	clients, _ := api.Clients(ctx, v.Name)
	return slices.ContainsFunc(clients, followsLogAsFirstRelease), ctx.Err()
}

func followsLogAsFirstRelease(c *management.Connection) bool {
	name, _ := c.Properties["connection_name"].(string)
	return strings.HasPrefix(name, "shardproxy ") && strings.HasSuffix(name, " control") && c.Properties[rabbit.KeyVersionProperty] == nil
}
