package shardproxy_test

import (
	"context"
	"log"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/testcontainers/testcontainers-go"

	"github.com/shardproxy/shardproxy/testcontainers/shardproxy"
)

func ExampleRun() {
	ctx := context.Background()
	pool, err := shardproxy.Run(ctx, "shardproxy:dev",
		shardproxy.WithPolicy("{queue: orders, key: 'header:order-id', backend: stream}"))
	defer func() {
		if err := testcontainers.TerminateContainer(pool); err != nil {
			log.Print(err)
		}
	}()
	if err != nil {
		log.Print(err)
		return
	}
	url, err := pool.AmqpURL(ctx)
	if err != nil {
		log.Print(err)
		return
	}
	connection, err := amqp.Dial(url)
	if err != nil {
		log.Print(err)
		return
	}
	defer connection.Close()
}
