package shardproxytest_test

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/shardproxytest"
)

// t stands for the argument of a test function.
var t *testing.T

func ExampleStart() {
	sidecar := shardproxytest.Start(t, "amqp://guest:guest@localhost:5672/", "--queue", "orders", "--key", "header:order-id")

	connection, err := amqp.Dial(sidecar.AmqpURL())
	if err != nil {
		t.Fatal(err)
	}
	defer connection.Close()
}
