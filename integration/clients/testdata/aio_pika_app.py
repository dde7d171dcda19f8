"""Orders through a topic binding, with aio-pika's robust connection."""

import asyncio
import json
import sys

import aio_pika
from aio_pika.abc import AbstractExchange, AbstractQueue


async def publish(exchange: AbstractExchange) -> None:
    while line := (await asyncio.to_thread(sys.stdin.readline)).strip():
        headers = {"customer": json.loads(line)["customer"]}
        message = aio_pika.Message(line.encode(), headers=headers, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
        while True:
            try:
                await exchange.publish(message, "order.new", timeout=5)
                break
            except (*aio_pika.exceptions.CONNECTION_EXCEPTIONS, asyncio.TimeoutError, asyncio.CancelledError) as error:
                print("trying again:", repr(error), file=sys.stderr)
                await asyncio.sleep(0.2)
        print(line, flush=True)


async def consume(queue: AbstractQueue) -> None:
    async def handle(message: aio_pika.abc.AbstractIncomingMessage) -> None:
        async with message.process():
            assert (message.exchange, message.routing_key) == ("shop", "order.new")
            print(message.body.decode(), flush=True)
            await asyncio.sleep(0.05)

    await queue.consume(handle)
    await asyncio.Future()


async def main(role: str, url: str) -> None:
    async with await aio_pika.connect_robust(url + "?reconnect_interval=0.2") as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=10)
        exchange = await channel.declare_exchange("shop", aio_pika.ExchangeType.TOPIC, durable=True)
        queue = await channel.declare_queue("orders", durable=True)
        await queue.bind(exchange, "order.*")
        await (publish(exchange) if role == "publish" else consume(queue))


asyncio.run(main(*sys.argv[1:]))
