// Command watermill handles orders through a fanout exchange, with Watermill's durable publish and subscribe.
// It opens a channel for each publish. With "defaults" after the URL, it asks for no confirms.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
)

const topic = "shop"

func main() {
	config := amqp.NewDurablePubSubConfig(os.Args[2], amqp.GenerateQueueNameConstant("orders"))
	config.Publish.ConfirmDelivery = len(os.Args) == 3
	logger := watermill.NewStdLogger(false, false)
	subscriber, err := amqp.NewSubscriber(config, logger)
	check(err)
	if os.Args[1] == "consume" {
		consume(subscriber)
		return
	}
	check(subscriber.SubscribeInitialize(topic))
	publisher, err := amqp.NewPublisher(config, logger)
	check(err)
	publish(publisher)
	check(publisher.Close())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func publish(publisher message.Publisher) {
	for input := bufio.NewScanner(os.Stdin); input.Scan(); fmt.Println(input.Text()) {
		order := message.NewMessage(watermill.NewUUID(), []byte(input.Text()))
		for err := publisher.Publish(topic, order); err != nil; err = publisher.Publish(topic, order) {
			log.Println("trying again:", err)
			time.Sleep(200 * time.Millisecond)
		}
	}
}

// consume fails every tenth delivery, which Watermill requeues.
func consume(subscriber message.Subscriber) {
	orders, err := subscriber.Subscribe(context.Background(), topic)
	check(err)
	count := 0
	for order := range orders {
		time.Sleep(5 * time.Millisecond)
		if count++; count%10 == 0 {
			order.Nack()
			continue
		}
		fmt.Println(string(order.Payload))
		order.Ack()
	}
}
