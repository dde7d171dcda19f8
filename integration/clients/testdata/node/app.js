// Orders on one queue, with amqplib's promises and batches settled by ackAll and nackAll.
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const amqp = require("amqplib");

const [role, url] = process.argv.slice(2);

/** @param {(connection: amqp.ChannelModel) => Promise<void>} work */
async function withConnection(work) {
  for (;;) {
    try {
      const connection = await amqp.connect(url, { noDelay: true });
      connection.on("error", (error) => console.error("lost:", error.message));
      await work(connection);
      return await connection.close();
    } catch (error) {
      console.error("reconnecting:", error.message);
      await sleep(200);
    }
  }
}

/** @returns {Promise<void>} */
async function publish() {
  const lines = readline.createInterface({ input: process.stdin })[Symbol.asyncIterator]();
  let line = (await lines.next()).value;
  await withConnection(async (connection) => {
    const channel = await connection.createConfirmChannel();
    await channel.assertQueue("orders");
    for (; line; line = (await lines.next()).value) {
      channel.sendToQueue("orders", Buffer.from(line), { persistent: true, headers: { customer: JSON.parse(line).customer } });
      await channel.waitForConfirms();
      console.log(line);
    }
  });
}

/** @param {amqp.ChannelModel} connection */
async function consume(connection) {
  const channel = await connection.createChannel();
  await channel.assertQueue("orders");
  await channel.prefetch(20);
  for (let round = 1; ; round++) {
    const batch = [];
    const { consumerTag } = await channel.consume("orders", (message) => batch.push(message));
    await sleep(100);
    // Tag 0 would also settle what is still on its way.
    await channel.cancel(consumerTag);
    if (round % 4 === 0) {
      channel.nackAll();
    } else {
      batch.forEach((message) => console.log(message.content.toString()));
      channel.ackAll();
    }
  }
}

role === "publish" ? publish() : withConnection(consume);
