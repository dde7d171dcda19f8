package sharded

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// maxUnsentAnswers bounds the answers on their way. One that is dropped only keeps its asker waiting.
const maxUnsentAnswers = 1024

// notice is a question or an answer. Anyone who may use the default exchange can send one,
// so an answer counts only with its question's random token, and a question must be harmless.
type notice struct {
	Token string `json:"token"`
	// Asker is the writer that waits for the answer. It is "" in the answer itself.
	Asker string `json:"asker,omitempty"`
	Text  string `json:"text,omitempty"`
}

// Notices carries small messages between writers. They pass through the broker to
// each writer's life queue, so they need no gossip.
type Notices struct {
	// Asked gets each question, which is answered when it returns. It must be set before the log starts, and not block.
	Asked func(question string)

	vhost   *VHost
	sending *semaphore.Weighted
	// expected holds a func(answer string) for each token.
	expected sync.Map
}

// Expect calls answered, which must not block, when an answer with this token comes, unless forget was called first.
func (n *Notices) Expect(token string, answered func(answer string)) (forget func()) {
	return n.Listen(token, func(answer string) {
		if _, first := n.expected.LoadAndDelete(token); first {
			answered(answer)
		}
	})
}

// Listen is Expect for any number of answers.
func (n *Notices) Listen(token string, answered func(answer string)) (forget func()) {
	n.expected.Store(token, answered)
	return func() { n.expected.Delete(token) }
}

// AnswerAndWait returns nil once the broker has the answer, and so fails when the asker is dead.
func (n *Notices) AnswerAndWait(ctx context.Context, asker, token, answer string) error {
	return n.send(ctx, asker, notice{Token: token, Text: answer})
}

// Ask returns when a writer has answered, or has turned out to be dead.
func (n *Notices) Ask(ctx context.Context, writer, question string) error {
	log := n.vhost.Log
	if err := log.Register(ctx); err != nil {
		return err
	}
	token, answered := rand.Text(), wait.NewSignal()
	defer n.Expect(token, func(string) { answered.Raise() })()
	err := n.send(ctx, writer, notice{Token: token, Asker: log.Writer(), Text: question})
	if errors.Is(err, backend.ErrUnroutable) {
		return nil
	}
	if err != nil {
		return err
	}
	select {
	case <-answered:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Silent picks the writers that do not answer in time. It picks none unless this member does, since the fault may then be its own.
func (n *Notices) Silent(ctx context.Context, writers []string, patience time.Duration) (silent []string, err error) {
	if err := n.vhost.Log.Register(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	failures := make([]error, len(writers))
	var asking sync.WaitGroup
	for i, writer := range writers {
		asking.Go(func() { failures[i] = n.Ask(ctx, writer, "") })
	}
	heardItself := n.Ask(ctx, n.vhost.Log.Writer(), "") == nil
	asking.Wait()
	for i, failure := range failures {
		if failure != nil && heardItself {
			silent = append(silent, writers[i])
		}
	}
	return silent, nil
}

// Answer never blocks, and may fail unnoticed.
func (n *Notices) Answer(asker, token, answer string) {
	v := n.vhost
	if asker == v.Log.Writer() {
		n.take(notice{Token: token, Text: answer})
		return
	}
	if !n.sending.TryAcquire(1) {
		return
	}
	v.Tasks.Go(func() {
		defer n.sending.Release(1)
		ctx, cancel := context.WithTimeout(v.Ctx, CallTimeout)
		defer cancel()
		_ = n.send(ctx, asker, notice{Token: token, Text: answer})
	})
}

func (n *Notices) send(ctx context.Context, writer string, content notice) error {
	// Nothing in a notice can fail to encode.
	body, _ := json.Marshal(content)
	return n.vhost.Queues.Publisher.PublishAndWait(ctx, "", &wire.Message{RoutingKey: controllog.LifeQueue(writer), Properties: wire.NoProperties, Body: body})
}

func (n *Notices) receive(body []byte) {
	var received notice
	if json.Unmarshal(body, &received) == nil {
		n.take(received)
	}
}

func (n *Notices) take(received notice) {
	if received.Asker != "" {
		n.Asked(received.Text)
		n.Answer(received.Asker, received.Token, "")
	} else if answered, expected := n.expected.Load(received.Token); expected {
		answered.(func(string))(received.Text)
	}
}
