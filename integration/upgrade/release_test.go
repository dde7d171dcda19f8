// Package upgrade_test rolls a pool from a release to the present tree, under traffic,
// and follows the manual's pages on adopting, restoring and upgrading.
package upgrade_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func buildRelease(t *testing.T) string {
	rig.OnlyLong(t, "building a release takes minutes")
	if !rig.HasRelease() {
		t.Skipf("git does not find commit %s here; a shallow clone needs git fetch --unshallow", rig.Release)
	}
	return rig.BuildRelease(t)
}
