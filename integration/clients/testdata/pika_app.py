"""Orders through a sharding exchange, with pika's blocking connection."""

import json
import sys
import time
from typing import Callable

import pika
from pika.adapters.blocking_connection import BlockingChannel

BATCH = 25


def with_channel(url: str, work: Callable[[BlockingChannel], None]) -> None:
    while True:
        try:
            with pika.BlockingConnection(pika.URLParameters(url)) as connection:
                channel = connection.channel()
                channel.exchange_declare("orders", "x-modulus-hash", durable=True)
                channel.queue_declare("orders", durable=True)
                return work(channel)
        except pika.exceptions.AMQPConnectionError as error:
            print("reconnecting:", repr(error), file=sys.stderr)
            time.sleep(0.2)


def publish(url: str) -> None:
    line = sys.stdin.readline()

    def send_all(channel: BlockingChannel) -> None:
        nonlocal line
        channel.confirm_delivery()
        while line:
            headers = {"customer": json.loads(line)["customer"]}
            properties = pika.BasicProperties(headers=headers, delivery_mode=2)
            channel.basic_publish("orders", "new", line.strip(), properties, mandatory=True)
            print(line.strip(), flush=True)
            line = sys.stdin.readline()

    with_channel(url, send_all)


def consume(channel: BlockingChannel) -> None:
    channel.basic_qos(prefetch_count=10)
    while True:
        for count, (method, _, body) in enumerate(channel.consume("orders"), 1):
            time.sleep(0.005)
            print(body.decode(), flush=True)
            channel.basic_ack(method.delivery_tag)
            if count == BATCH:
                break
        # pika rejects what it has buffered, and what arrives around the cancel.
        channel.cancel()


if sys.argv[1] == "publish":
    publish(sys.argv[2])
else:
    with_channel(sys.argv[2], consume)
