"""Writes to and reads from topics of one partition, and prints a history; see history.rs.

Usage: workload.py PLAIN_ADDRESSES TLS_ADDRESSES CA SEED WRITERS TOPIC...

When standard input closes, it ends its transactions, waits for every acknowledgement and reads each
topic once more.
"""

import os
import random
import select
import sys
import threading
import time
import traceback

from clients import PLAIN, TLS, digest, emit, produce, seed, topics, writers
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from transactor import Transactor

TICK_SECONDS = 0.2
RECORDS_PER_TICK = 40
# In each topic. The load begins with as many, so that there are soon segments to damage.
UNACKNOWLEDGED_MAX = 500
RECORDS_PER_VISIT = 30
VISIT_SECONDS_MAX = 2
RECENT_RECORDS = 2000

dice = random.Random(int(seed))


class Writer:
    """An idempotent producer for each partition, which never gives a record up."""

    def __init__(self):
        settings = {
            **PLAIN,
            "enable.idempotence": True,
            "acks": "all",
            "message.timeout.ms": 0,
            "request.timeout.ms": 3000,
            # Small batches keep several requests in flight after a stall.
            "batch.num.messages": 20,
            # A new producer epoch, which can repeat records, shows only in this log.
            "debug": "eos",
            "log_level": 7,
        }
        # librdkafka takes a new epoch when one partition's batches overtake each other, and then
        # sends again as new what its other partitions may have stored.
        self.producers = [Producer(settings) for _ in topics]
        self.waiting = [0 for _ in topics]
        self.ends = [0 for _ in topics]

    def send(self, partition):
        if self.waiting[partition] >= UNACKNOWLEDGED_MAX:
            return
        produce(self.producers[partition], partition, dice, self.report)
        self.waiting[partition] += 1

    def report(self, error, message):
        partition, offset = topics.index(message.topic()), message.offset()
        self.waiting[partition] -= 1
        if error:
            emit("failed", "producer", message.topic(), error.name())
        elif offset is None or offset < 0:
            # librdkafka infers this acknowledgement from that of a later batch.
            emit("acked", partition, int(message.key()))
        else:
            emit("acked", partition, int(message.key()), offset)
            self.ends[partition] = max(self.ends[partition], offset + 1)


class Reader:
    """A consumer that checks CRCs, and never moves its position by itself."""

    def __init__(self, name, settings):
        self.name = name
        self.consumer = Consumer(
            {
                "isolation.level": "read_committed",
                **settings,
                "group.id": name,
                "enable.auto.commit": False,
                "auto.offset.reset": "error",
                "check.crcs": True,
                "fetch.error.backoff.ms": 100,
            }
        )
        self.positions = {}
        self.at_end = set()

    def seek(self, positions):
        self.positions = positions
        for partition, offset in positions.items():
            emit("seek", self.name, partition, offset)
        self.consumer.assign([TopicPartition(topics[p], 0, at) for p, at in positions.items()])

    def read(self, most=10_000, seconds=0):
        messages = self.consumer.consume(most, seconds)
        for message in messages:
            error = message.error()
            if error and error.code() == KafkaError._PARTITION_EOF:
                self.at_end.add(message.topic())
            elif error:
                emit("failed", self.name, message.topic(), error.name(), error.str())
            else:
                partition, key = topics.index(message.topic()), message.key() or b""
                found = digest(key, message.value(), message.timestamp()[1], message.headers())
                number = int(key) if key.isdigit() else -1
                emit("read", self.name, partition, message.offset(), number, found)
                self.positions[partition] = message.offset() + 1
        return len(messages)

    def has_reached(self, ends):
        return all(self.positions[partition] >= end for partition, end in enumerate(ends))


class Roamer(Reader):
    """Reads a little here and there, since rot lies in what the others have left behind."""

    def __init__(self, name, settings):
        small = {"queued.min.messages": 1, "max.partition.fetch.bytes": 16384}
        super().__init__(name, {**settings, **small, "fetch.wait.max.ms": 100})
        self.left, self.deadline = 0, 0

    def roam(self, ends):
        if self.left > 0 and time.monotonic() < self.deadline:
            self.left -= self.read(self.left)
            return
        partition = dice.randrange(len(topics))
        end = ends[partition]
        if end > 0:
            start = dice.choice([0, max(0, end - RECENT_RECORDS)])
            self.seek({partition: dice.randrange(start, end)})
            self.left, self.deadline = RECORDS_PER_VISIT, time.monotonic() + VISIT_SECONDS_MAX


def from_the_start(name, settings):
    reader = Reader(name, settings)
    reader.seek(dict.fromkeys(range(len(topics)), 0))
    return reader


def transact(index, stop):
    Transactor(index, random.Random(f"{seed} {index}")).run(stop)


def die(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main():
    stop, threading.excepthook = threading.Event(), die
    threads = [
        threading.Thread(target=transact, args=(index, stop), daemon=True)
        for index in range(int(writers))
    ]
    for thread in threads:
        thread.start()
    writer, tail = Writer(), from_the_start("tail", PLAIN)
    roamers = [
        Roamer("plain", {**PLAIN, "isolation.level": "read_uncommitted"}),
        Roamer("tls", TLS),
    ]
    for partition in list(range(len(topics))) * UNACKNOWLEDGED_MAX:
        writer.send(partition)
    while not select.select([sys.stdin], [], [], TICK_SECONDS)[0]:
        for _ in range(RECORDS_PER_TICK):
            writer.send(dice.randrange(len(topics)))
        for producer in writer.producers:
            producer.poll(0)
        tail.read()
        for roamer in roamers:
            roamer.roam(writer.ends)
        sys.stdout.flush()

    stop.set()
    for thread in threads:
        thread.join()
    for partition, producer in enumerate(writer.producers):
        producer.flush()
        # No reader gets to this one while a transaction hangs.
        writer.send(partition)
        producer.flush()
    while not tail.has_reached(writer.ends):
        tail.read(seconds=TICK_SECONDS)
    last = from_the_start("last", {**PLAIN, "enable.partition.eof": True})
    while len(last.at_end) < len(topics):
        last.read(seconds=TICK_SECONDS)
    for reader in [tail, last, *roamers]:
        reader.consumer.close()


if __name__ == "__main__":
    main()
