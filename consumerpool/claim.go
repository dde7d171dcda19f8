package consumerpool

// Claim is what one member tells the pool about one unit.
type Claim struct {
	// Shards is the number of shards in the unit.
	Shards int
	// Consumers is the number of app consumers on this member.
	Consumers int
	// Owned lists the shards that the member is assigned and subscribed to,
	// and those that it used to own and has not yet let go.
	Owned []int
	// Active lists the shards on which the broker delivers to the member.
	Active []int
	// Load is messages a second on its Active shards, from a LoadMeter.
	Load map[int]uint32
}

// Claims holds a member's claims by unit, an opaque key for one generation of one queue.
type Claims map[string]Claim

// Seat is the assignment of one shard, as one member sees it.
type Seat struct {
	// Owner is the member that should read the shard, or "" when nobody has consumers.
	Owner string
	// OwnerReady reports that the owner lists the shard in Owned.
	OwnerReady bool
	// Standby reports that this member should wait behind the owner.
	Standby bool
}
