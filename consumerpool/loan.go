package consumerpool

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// A shard's holder lends messages to members whose consumers are idle. The message stays
// unacked at the holder's reader, and the borrower reports what its app did with it. This
// file has what the two say to each other. Four rules keep a key at one consumer:
//
//  1. A borrower registers on the broker before it takes a loan, and stays until it holds none.
//  2. A holder lends only while its reader is fresh, so every borrower has registered before the next reader starts.
//  3. A reader dispatches nothing until each registered borrower has stated its keys, and then keeps those back.
//  4. A holder takes a loan back only when the borrower says so, or the broker has dropped the borrower.

// Lending carries out a group's decisions about loans. Its methods never call the group.
type Lending interface {
	// Borrow connects to the shard's holder and then registers on the broker. The events go to b.
	Borrow(b *Borrowing) Lender
	// HasRoom reports whether the memory budget allows more loans of this set.
	HasRoom(set *ShardSet) bool
	// Borrowed and Returned say that a lent message has come, and that the group is done with it.
	Borrowed(m *Message)
	Returned(m *Message)
	// Audit asks the broker about a shard's borrowers, and answers with Subscription.Audited.
	// The missing ones are those whose link to this reader is cut.
	Audit(s *Subscription, missing []string)
}

// Lender is a borrower's link to the holder, with its registration. Its methods never block.
type Lender interface {
	Send(Report)
	// State makes a statement known to whoever holds the shard, now or later.
	State(Statement)
	// Fresh reports whether the broker must still have the registration.
	Fresh() bool
	// Close ends the link and, after the last statement, the registration. Borrowing.Closed follows.
	Close()
}

// Loan is a message on its way to a borrower.
type Loan struct {
	wire.Message
	// Serial names the loan on its link. A message that is lent again gets a new one.
	Serial uint64
	// The rest is as in Message.
	ID, Offset, Key      uint64
	Expiry               origin.Expiry
	Failures, Strikes    int
	Redelivered, Suspect bool
}

// Grant is what a holder says to a borrower.
type Grant struct {
	// Heard is the number of the last report that the holder has acted on.
	Heard uint64
	Loans []Loan
	// Recall asks for the loans that no app has yet, and End says that the holder has no use for more reports.
	Recall, End bool
}

// Report is what a borrower says to a holder.
type Report struct {
	Number  uint64
	Results []Result
	// Reset gives back every loan but those in Kept, also those that are still on their way.
	Reset bool
	Kept  []uint64
	// Accused is the loan that goes on trial next, or 0.
	Accused uint64
	// Leaving says that the borrower holds nothing, and waits for Grant.End.
	Leaving bool
	Capacity
}

// Result is how the delivery of a loan ended.
type Result struct {
	Serial  uint64
	Outcome Outcome
	// Consumer names the one that had the loan, unless it acked.
	Consumer string
}

// Capacity is a borrower's room for loans.
type Capacity struct {
	// Limit is the most loans that may be out at once.
	Limit int
	// Taken counts the loans that apps have, and TakenBytes their size.
	Taken, TakenBytes int
	// Consumers counts the borrower's consumers, and Busy the other messages that they hold.
	Consumers, Busy int
	// Priority is the highest of theirs.
	Priority int
}

// Statement is what a borrower holds once its link has ended. It takes no more loans from
// then on, so a statement stays true however late it is heard, and by whatever way.
type Statement struct {
	// Borrower is the ID under which it has registered.
	Borrower string
	// Keys are those that its apps hold, and KeySpec says how they were taken from the messages.
	Keys    []uint64
	KeySpec string
	// Report has all the results that the holder may have missed. The highest number is the latest.
	Report Report
}

// Audit is what the broker says of a shard's borrowers.
type Audit struct {
	// Registered counts them all.
	Registered int
	// Present says of the missing borrowers, and of those that had made a statement before
	// the count, whether each was still registered after it.
	Present map[string]bool
	// Statements has the latest of each borrower in Present, as of after those checks.
	Statements []Statement
	// Failed says that the broker gave no answer.
	Failed bool
}

// Offer says that a member has messages of a shard to lend.
type Offer struct {
	Member string
	Shard  *Shard
}

// offerPrefix starts the name of a claim that lists, as Active, the shards of a set that have messages to lend.
const offerPrefix = "lends/"

// AddOffers adds to this member's claims the shards that it has messages of to lend.
func (g *Group) AddOffers(claims Claims) {
	for _, set := range g.sets {
		offer := Claim{Shards: len(set.Shards)}
		for _, shard := range set.Shards {
			if s := shard.subscription; s != nil && s.lending.offered {
				offer.Active = append(offer.Active, shard.Index)
			}
		}
		if len(offer.Active) > 0 {
			claims[offerPrefix+set.Name] = offer
		}
	}
}

// Peers is what gossip has of the other members.
type Peers struct {
	// Names is sorted.
	Names  []string
	Claims map[string]Claims
	// SomeOlder says that one of them could become a holder without asking who has borrowed.
	SomeOlder bool
}

// Meet finds out whether there is anybody to lend to, or to borrow from.
func (g *Group) Meet(peers Peers, now time.Time) {
	g.offers, g.mayLend = g.offers[:0], false
	for _, set := range g.sets {
		name := offerPrefix + set.Name
		for _, member := range peers.Names {
			claims := peers.Claims[member]
			g.mayLend = g.mayLend || !peers.SomeOlder && claims[set.Name].Consumers > 0
			for _, shard := range claims[name].Active {
				if shard < len(set.Shards) {
					g.offers = append(g.offers, Offer{member, set.Shards[shard]})
				}
			}
		}
	}
	g.seekLoans(now)
}
