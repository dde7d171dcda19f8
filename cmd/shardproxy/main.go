// Command shardproxy shards a hot RabbitMQ queue for apps that stay unchanged.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	os.Exit(execute(untilSignal(), newRootCommand(), os.Args[1:]))
}

// untilSignal returns a context that SIGTERM or SIGINT cancels. A second signal
// ends the process at once.
func untilSignal() context.Context {
	const killedBySignal = 128
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		cancel()
		number, _ := (<-signals).(syscall.Signal)
		os.Exit(killedBySignal + int(number))
	}()
	return ctx
}
