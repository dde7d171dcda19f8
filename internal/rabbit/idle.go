package rabbit

import (
	"sync"
	"time"
)

// idleChannelTime is how long a channel waits for the next count. It is short, since the account may have few.
const idleChannelTime = 1500 * time.Millisecond

// idleChannels keeps the channels of counts, which leave nothing behind on one. Opening
// and closing a channel costs the broker several times what a count does.
type idleChannels struct {
	mu       sync.Mutex
	channels []*idleChannel
}

type idleChannel struct {
	*Channel
	connection *Connection
	expiry     *time.Timer
}

// onIdleChannel is a runner.
func (t *Topology) onIdleChannel(connection *Connection, work func(*Channel) error) (err error) {
	if t.narrow.Load() {
		return connection.Do(work)
	}
	channel := t.idle.take(connection)
	if channel == nil {
		channel, err = connection.Channel()
	}
	if err != nil {
		return err
	}
	err = work(channel)
	if err != nil {
		channel.Close()
		return err
	}
	if kept := t.idle.keep(connection, channel); !kept {
		channel.Close()
	}
	return nil
}

// take returns the channel that was used last, so that the others can run out.
func (p *idleChannels) take(connection *Connection) *Channel {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.channels) > 0 {
		last := p.channels[len(p.channels)-1]
		p.channels = p.channels[:len(p.channels)-1]
		unexpired := last.expiry.Stop()
		if unexpired && last.connection == connection && !last.IsClosed() {
			return last.Channel
		}
	}
	return nil
}

func (p *idleChannels) keep(connection *Connection, channel *Channel) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.channels) == ParallelChannels {
		return false
	}
	p.channels = append(p.channels, &idleChannel{channel, connection, time.AfterFunc(idleChannelTime, channel.Close)})
	return true
}
