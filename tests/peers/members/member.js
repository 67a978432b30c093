// A group member on kafkajs; see tests/tests/groups/member.rs.
"use strict";

const { Kafka, logLevel } = require("kafkajs");

const [brokers, groupId, topic, clientId] = process.argv.slice(2);

async function main() {
  const kafka = new Kafka({
    brokers: brokers.split(","),
    clientId,
    connectionTimeout: 30000,
    retry: { retries: 10 },
    logLevel: logLevel.WARN,
    // The default logger writes to stdout, which is for the records.
    logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
  });
  const consumer = kafka.consumer({ groupId, heartbeatInterval: 300, maxWaitTimeInMs: 300 });
  process.on("SIGTERM", () => consumer.disconnect().then(() => process.exit(0)));
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => {
      console.log(`${partition} ${message.offset} ${message.value}`);
    },
  });
}

main();
