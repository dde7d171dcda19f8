// Orders on one queue, with a NestJS microservice. With "defaults" after the URL, it has none of the settings for order.
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Controller, Module } = require("@nestjs/common");
const { NestFactory } = require("@nestjs/core");
const { ClientProxyFactory, Ctx, EventPattern, MessagePattern, Payload, Transport } = require("@nestjs/microservices");
const { lastValueFrom } = require("rxjs");

const [role, url, defaults] = process.argv.slice(2);
const options = { urls: [url], queue: "orders", socketOptions: { reconnectTimeInSeconds: 0.2 } };

class Orders {
  /** Handlers take unequal times, so they would finish out of order if two of one customer ran at once. */
  async ship(order, context) {
    if (!defaults) await sleep((order.seq * 7) % 20);
    console.log(JSON.stringify(order));
    if (!defaults) context.getChannelRef().ack(context.getMessage());
  }

  quote(order) {
    return order.seq;
  }
}

class App {}

// Node has no syntax for decorators.
for (const [method, pattern] of [["ship", EventPattern], ["quote", MessagePattern]]) {
  Payload()(Orders.prototype, method, 0);
  Ctx()(Orders.prototype, method, 1);
  pattern(method)(Orders.prototype, method, Object.getOwnPropertyDescriptor(Orders.prototype, method));
}
Controller()(Orders);
Module({ controllers: [Orders] })(App);

async function consume() {
  const service = { transport: Transport.RMQ, options: defaults ? options : { ...options, noAck: false }, logger: false };
  await (await NestFactory.createMicroservice(App, service)).listen();
}

async function emit(client, order) {
  for (;;) {
    try {
      return await lastValueFrom(client.emit("ship", order), { defaultValue: null });
    } catch (error) {
      console.error("trying again:", error);
      await sleep(200);
    }
  }
}

async function publish() {
  const client = ClientProxyFactory.create({ transport: Transport.RMQ, options: defaults ? options : { ...options, persistent: true } });
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const order = JSON.parse(line);
    await emit(client, order);
    // A request is answered by direct reply-to, and takes another way to its shard than the events around it.
    if (defaults && order.seq % 25 === 0 && (await lastValueFrom(client.send("quote", order))) !== order.seq) {
      throw new Error("the reply is another request's");
    }
    console.log(line);
  }
  await client.close();
}

role === "publish" ? publish() : consume();
