// Orders through a topic binding, with rascal on its defaults: a pool of channels, confirms, and a prefetch of 10.
const { once } = require("node:events");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { BrokerAsPromised, withDefaultConfig } = require("rascal");

const [role, url] = process.argv.slice(2);
const config = withDefaultConfig({
  vhosts: {
    "/": {
      connection: { url, socketOptions: { noDelay: true } },
      exchanges: ["shop"],
      queues: ["orders"],
      bindings: ["shop[order.#] -> orders"],
      publications: { order: { exchange: "shop", routingKey: "order.new" } },
      subscriptions: { orders: { queue: "orders" } },
    },
  },
});
const complain = (error) => console.error("going on after:", error.message);

async function send(broker, order) {
  for (;;) {
    try {
      const publication = await broker.publish("order", order, { options: { headers: { customer: order.customer } } });
      return await once(publication.on("error", complain), "success");
    } catch (error) {
      complain(error);
      await sleep(200);
    }
  }
}

async function publish(broker) {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    await send(broker, JSON.parse(line));
    console.log(line);
  }
  await broker.shutdown();
}

/** Handlers take unequal times, and every tenth order fails at first. */
async function consume(broker) {
  const subscription = await broker.subscribe("orders");
  subscription.on("error", complain).on("message", async (message, order, ackOrNack) => {
    await sleep((order.seq * 7) % 20);
    if (order.seq % 10 === 3 && !message.fields.redelivered) {
      return ackOrNack(new Error("not yet"), { strategy: "nack", requeue: true, defer: 10 });
    }
    console.log(JSON.stringify(order));
    return ackOrNack();
  });
}

BrokerAsPromised.create(config).then((broker) => (role === "publish" ? publish : consume)(broker.on("error", complain)));
