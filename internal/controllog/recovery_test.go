package controllog

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// site is a vhost whose log has the queue "orders".
type site struct {
	*testing.T
	vhost      *rig.VHost
	connection *rabbit.Connection
	first      *Log
	secret     []byte

	mu     sync.Mutex
	logged strings.Builder
}

func newSite(t *testing.T, prepare ...func(*site)) *site {
	t.Parallel()
	s := &site{T: t, vhost: rig.Shared(t).NewVHost(t)}
	var err error
	s.connection, err = s.vhost.Dialer().Connect(patient(t), s.vhost.Name, "test")
	rig.Check(t, "connect", err)
	t.Cleanup(s.connection.Shutdown)
	for _, step := range prepare {
		step(s)
	}
	channel := s.channel()
	_, err = channel.QueueDeclare(routing.Stem("orders")+"g-0", true, false, false, false, nil)
	rig.Check(t, "declare the shard", errors.Join(err, channel.Close()))
	s.first = s.start("first", s.vhost.Dialer())
	rig.Check(t, "propose", s.first.Append(patient(t), proposal("g")))
	rig.Check(t, "open", s.first.Append(patient(t), layout.Open{Generation: "g"}))
	s.secret = s.first.State().Secret
	return s
}

func (s *site) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.logged.Write(line)
}

func (s *site) hasLogged(words string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Contains(s.logged.String(), words)
}

// start fails the test if the member ever forgets the queue.
func (s *site) start(member string, dialer *rabbit.Dialer) *Log {
	knew := false
	l := New(Options{
		Dialer: dialer, VHost: s.vhost.Name, Member: member, Logger: slog.New(slog.NewTextHandler(s, nil)),
		Changed: func(state *layout.State) {
			knows := state.Layouts["orders"] != nil
			if knew && !knows {
				s.Errorf("%s forgot the queue", member)
			}
			knew = knows
		},
	})
	l.Start()
	s.Cleanup(l.Close)
	return l
}

func (s *site) ready(member string) *Log {
	l := s.start(member, s.vhost.Dialer())
	rig.Check(s, "read the log", l.Ready(patient(s.T)))
	return l
}

// behindRelay returns a member whose link can be cut.
func (s *site) behindRelay(member string) (*Log, *rig.Relay) {
	relay, dialer := rig.NewRelay(s, s.vhost.Broker.Address), s.vhost.Dialer()
	dialer.Endpoints[0].Address = relay.Addr()
	l := s.start(member, dialer)
	rig.Check(s, "read the log", l.Ready(patient(s.T)))
	return l, relay
}

func (s *site) channel() *amqp.Channel { return rig.Channel(s, s.vhost.Dial(s)) }

func (s *site) delete(queues ...string) {
	for _, name := range queues {
		_, err := s.channel().QueueDelete(name, false, false, false)
		rig.Check(s, "delete "+name, err)
	}
}

func (s *site) setPolicy(pattern string, definition rabbithole.PolicyDefinition) {
	policy := rabbithole.Policy{Pattern: pattern, ApplyTo: "all", Definition: definition}
	rig.Check(s, "set a policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "catch-all", policy)))
}

// agree checks that all can append, and end with one state that has the queue and the secret.
func (s *site) agree(logs ...*Log) {
	s.Helper()
	for _, l := range logs {
		rig.Check(s, "register", l.Register(patient(s.T)))
		rig.Check(s, "append", l.Append(patient(s.T), note(l.options.Member)))
	}
	for _, l := range logs {
		rig.Eventually(s, l.options.Member+" has the log's state", func() bool {
			state, err := Peek(patient(s.T), s.connection)
			stored, _ := json.Marshal(state)
			held, _ := json.Marshal(l.State())
			return err == nil && bytes.Equal(stored, held)
		})
		s.checkWhole(l.State())
	}
}

func (s *site) checkWhole(state *layout.State) {
	s.Helper()
	if state.Layouts["orders"] == nil || !bytes.Equal(state.Secret, s.secret) {
		s.Fatalf("the queue or the secret is lost: %+v", state)
	}
}

func (s *site) awaitBackup(key string) {
	rig.Eventually(s, "the backup has "+key, func() bool {
		// RabbitMQ 3.13 can close a connection that reads a stream while it is being declared.
		connection, err := s.vhost.Dialer().Connect(patient(s.T), s.vhost.Name, "test")
		rig.Check(s, "connect", err)
		defer connection.Shutdown()
		saved, _ := readBackup(patient(s.T), connection)
		return saved != nil && (saved.State.Notes[key] != nil || saved.State.Layouts[key] != nil)
	})
}

func TestAppendsOutliveTheExchange(t *testing.T) {
	unbind := func(s *site) error { return s.channel().QueueUnbind(Name, "", Name, nil) }
	for name, damage := range map[string]func(*site) error{
		"exchange": func(s *site) error { return s.channel().ExchangeDelete(Name, false, false) },
		"binding":  unbind,
		"binding, with an alternate exchange": func(s *site) error {
			rig.DeclareQueue(s, s.vhost.Dial(s), "unrouted", nil)
			s.setPolicy("^shardproxy", rabbithole.PolicyDefinition{"alternate-exchange": "amq.fanout"})
			return errors.Join(s.channel().QueueBind("unrouted", "", "amq.fanout", false, nil), unbind(s))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			rig.Check(t, "delete", damage(s))
			if s.agree(s.first); !s.hasLogged("did not reach the control log") || s.first.State().Restored != nil {
				t.Error("the repair was not logged, or took more than a declare")
			}
		})
	}
}

func TestRunningMembersPutADeletedLogBack(t *testing.T) {
	for name, streams := range map[string][]string{"log": {Name}, "log and backup": {BackupName, Name}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			logs := []*Log{s.first, s.ready("second"), s.ready("third")}
			for round := range 2 {
				s.agree(logs...)
				s.delete(streams...)
				logs = append(logs, s.start(fmt.Sprint("fresh", round), s.vhost.Dialer()))
				rig.Check(t, "append meanwhile", s.first.Append(patient(t), layout.AddGroup{Queue: "orders"}))
			}
			s.agree(logs...)
		})
	}
}

func TestAMemberThatWasAwayAddsWhatOnlyItKnows(t *testing.T) {
	s := newSite(t)
	away, relay := s.behindRelay("away")
	s.first.Close()
	relay.Refuse()
	s.delete(BackupName, Name)
	fresh := s.ready("fresh")
	relay.Heal()
	rig.Eventually(t, "the queue is back", func() bool { return fresh.State().Layouts["orders"] != nil })
	s.agree(away, fresh)
}

func TestTheBackupReplacesALogThatNobodyKnows(t *testing.T) {
	s := newSite(t)
	rig.Check(t, "append", s.first.Append(patient(t), note("last")))
	s.first.Close()
	s.delete(Name)
	state, err := Peek(patient(t), s.connection)
	rig.Check(t, "peek", err)
	if s.checkWhole(state); state.Notes["last"] == nil {
		t.Error("closing did not bring the backup up to date")
	}
	logs := []*Log{s.start("a", s.vhost.Dialer()), s.start("b", s.vhost.Dialer())}
	for _, l := range logs {
		rig.Check(t, "read the log", l.Ready(patient(t)))
		s.checkWhole(l.State())
	}
	s.agree(logs...)
}

func TestALogWithNoBackupGetsOne(t *testing.T) {
	s := newSite(t)
	s.first.Close()
	s.delete(BackupName)
	s.ready("upgraded")
	s.awaitBackup("orders")
}

func TestTheBackupServesDuringAnAlarm(t *testing.T) {
	s := newSite(t)
	s.first.Close()
	s.delete(Name)
	l := underAlarm(t, s.vhost.Dialer(), s.vhost, s.checkWhole)
	rig.Check(t, "sync", l.Sync(patient(t)))
	s.checkWhole(l.State())
	l.appender.blocked.Store(false)
	s.agree(l)
}

func TestAFullVHostWorksWithoutABackup(t *testing.T) {
	s := newSite(t, func(s *site) {
		const shardLogAndLifeQueue = 3
		rig.Check(s, "limit", rig.Done(s.vhost.Management.PutVhostLimits(s.vhost.Name, rabbithole.VhostLimitsValues{"max-queues": shardLogAndLifeQueue})))
	})
	rig.Eventually(t, "the lack is logged", func() bool { return s.hasLogged("cannot back up") })
	s.agree(s.first)
}

// Earlier releases stop at a restore record, so only a loss may bring one.
func TestStartingTogetherRestoresNothing(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	var logs []*Log
	for i := range 6 {
		logs = append(logs, open(t, vhost.Dialer(), vhost, fmt.Sprint("m", i)))
	}
	for _, l := range logs {
		rig.Check(t, "register", l.Register(patient(t)))
	}
	if state := ready(t, vhost, "late").State(); state.Restored != nil {
		t.Errorf("the state is %+v", state)
	}
}

// truncate fills the log until a policy has removed all that it holds now.
func (s *site) truncate() {
	s.setPolicy("", rabbithole.PolicyDefinition{"max-length-bytes": 1000})
	last, err := amqpstream.Last(patient(s.T), s.connection, Name)
	rig.Check(s, "find the end", err)
	channel, err := s.connection.Channel()
	rig.Check(s, "open a channel", err)
	filler := make([]byte, logStream.SegmentBytes/2)
	rig.Check(s, "ask for confirms", channel.EnableConfirms())
	rig.Eventually(s, "the log's start is gone", func() bool {
		rig.Check(s, "fill", channel.PublishJSON(patient(s.T), Name, filler))
		// Retention can leave a stream with no message at all.
		rig.Check(s, "fill", channel.PublishJSON(patient(s.T), Name, nil))
		cursor, err := amqpstream.Open(s.connection, Name, 0, 1)
		rig.Check(s, "read", err)
		defer cursor.Close()
		first, err := cursor.Next(patient(s.T))
		return err == nil && first.Offset > last.Offset+1
	})
}

func TestATruncatedLogRecovers(t *testing.T) {
	t.Run("from a backup that it continues", func(t *testing.T) {
		s := newSite(t)
		s.truncate()
		rig.Check(t, "sync", s.first.Sync(patient(t)))
		s.first.backup.noteOwnRecord()
		s.first.Close()
		late := s.ready("late")
		if s.agree(late); late.State().Restored != nil {
			t.Error("a snapshot would have done")
		}
	})
	t.Run("from a running member", func(t *testing.T) {
		s := newSite(t)
		s.first.backup.flush()
		s.delete(BackupName)
		s.truncate()
		late := s.ready("late")
		if s.agree(s.first, late); late.State().Restored != nil {
			t.Error("a snapshot would have done")
		}
	})
	t.Run("from an older backup", func(t *testing.T) {
		s := newSite(t)
		s.first.Close()
		s.truncate()
		s.agree(s.start("a", s.vhost.Dialer()), s.start("b", s.vhost.Dialer()))
	})
	t.Run("never as an empty one", func(t *testing.T) {
		s := newSite(t)
		s.first.Close()
		s.delete(BackupName)
		s.truncate()
		if err := s.start("late", s.vhost.Dialer()).Ready(patient(t)); !errors.Is(err, ErrTruncated) {
			t.Errorf("starting gave %v", err)
		}
	})
}

func TestTheLifeQueueOutlastsExpiresAndTheLeaseEndsWithIt(t *testing.T) {
	s := newSite(t, func(s *site) { s.setPolicy("", rabbithole.PolicyDefinition{"expires": 1000}) })
	rig.Check(t, "register", s.first.Register(patient(t)))
	writer := s.first.Writer()
	rig.DeclareQueue(t, s.vhost.Dial(s), "unused", nil)
	rig.Eventually(t, "a younger queue expires", func() bool {
		_, err := s.vhost.Management.GetQueue(s.vhost.Name, "unused")
		return err != nil
	})
	_, err := s.channel().QueueDeclarePassive(LifeQueue(writer), false, false, false, false, nil)
	if refusal, _ := errors.AsType[*amqp.Error](err); refusal == nil || refusal.Code != amqp.ResourceLocked {
		t.Fatalf("asking for the life queue gave %v", err)
	}

	s.first.mu.Lock()
	owner := s.first.connection
	s.first.mu.Unlock()
	// The answer may lose the race with the end of the connection.
	_ = owner.Do(func(channel *rabbit.Channel) error { return channel.DeleteQueue(LifeQueue(writer)) })
	rig.Eventually(t, "the lease ends", func() bool { return !s.first.MayPublish() })
	if s.agree(s.first); s.first.Writer() == writer {
		t.Error("the lease went on without its queue")
	}
}

func TestAQuietLogKeepsTwoChannelsAndNothingUnacked(t *testing.T) {
	s := newSite(t)
	rig.Check(t, "register", s.first.Register(patient(t)))
	rig.Eventually(t, "the broker shows that", func() bool {
		all, _ := s.vhost.Management.ListChannels()
		channels, consumers, unacked := 0, 0, 0
		for _, channel := range all {
			if channel.Vhost == s.vhost.Name {
				channels, consumers, unacked = channels+1, consumers+channel.ConsumerCount, unacked+channel.UnacknowledgedMessageCount
			}
		}
		return channels == 2 && consumers == 2 && unacked == 0
	})
}
