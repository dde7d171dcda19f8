// Command go handles orders on one queue with amqp091-go, and waits for no reply
// that it can do without.
package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

func main() {
	work := consume
	if os.Args[1] == "publish" {
		work = (&publisher{input: bufio.NewScanner(os.Stdin)}).publish
	}
	for err := session(work); err != nil; err = session(work) {
		log.Println("reconnecting:", err)
		time.Sleep(200 * time.Millisecond)
	}
}

func session(work func(*amqp.Channel) error) error {
	connection, err := amqp.Dial(os.Args[2])
	if err != nil {
		return err
	}
	defer connection.Close()
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	if _, err := channel.QueueDeclare("orders", true, false, false, true, nil); err != nil {
		return err
	}
	return work(channel)
}

type publisher struct {
	input       *bufio.Scanner
	unconfirmed bool
}

func (p *publisher) publish(channel *amqp.Channel) error {
	if err := channel.Confirm(false); err != nil {
		return err
	}
	for ; p.unconfirmed || p.input.Scan(); p.unconfirmed = false {
		p.unconfirmed = true
		var order struct{ Customer int64 }
		if err := json.Unmarshal(p.input.Bytes(), &order); err != nil {
			log.Fatal(err)
		}
		confirm, err := channel.PublishWithDeferredConfirm("", "orders", false, false, amqp.Publishing{
			DeliveryMode: amqp.Persistent, Headers: amqp.Table{"customer": order.Customer}, Body: p.input.Bytes(),
		})
		if err != nil {
			return err
		}
		if !confirm.Wait() {
			return errors.New("not confirmed")
		}
		fmt.Println(p.input.Text())
	}
	return nil
}

func consume(channel *amqp.Channel) error {
	deliveries, err := channel.Consume("orders", "", false, false, false, true, nil)
	if err != nil {
		return err
	}
	for delivery := range deliveries {
		time.Sleep(5 * time.Millisecond)
		fmt.Println(string(delivery.Body))
		if err := delivery.Ack(false); err != nil {
			return err
		}
	}
	return amqp.ErrClosed
}
