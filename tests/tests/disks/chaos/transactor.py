"""An application that writes in transactions. It commits each one's number as its group's offset."""

import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

from clients import NUMBERS, PLAIN, emit, produce, topics
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

# Longer than a broker waits for a coordinator. Without a new epoch for each transaction, a request
# that outlives its client's patience could pass for one of the next (KIP-890).
TIMEOUT_MS = 6000
REST_SECONDS_MAX = 1.5
# By then the transaction has timed out.
OFFSET_SECONDS_MAX = 2 * TIMEOUT_MS / 1000


def persist(call, *arguments):
    """Repeats a call of the producer's while that says it may."""
    while True:
        try:
            return call(*arguments)
        except KafkaException as exception:
            if not exception.args[0].retriable():
                raise


def in_background(call, *arguments):
    """Persists in a call on a thread that can be left behind."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(persist(call, *arguments))
        except KafkaException as exception:
            outcome.set_exception(exception)

    Thread(target=run, daemon=True).start()
    return outcome


class Transactor:
    def __init__(self, index, dice):
        self.index, self.dice, self.name = index, dice, f"writer{index}"
        self.consumer = Consumer({**PLAIN, "group.id": self.name, "enable.auto.commit": False})
        self.producer = self.new_instance()
        self.owes_offset, self.last_offset = False, None

    def new_instance(self):
        settings = {"transactional.id": self.name, "transaction.timeout.ms": TIMEOUT_MS}
        producer = Producer({**PLAIN, **settings, "batch.num.messages": 3})
        persist(producer.init_transactions)
        return producer

    def run(self, stop):
        """When it returns, every one of its transactions has its markers."""
        while not stop.wait(self.dice.uniform(0, REST_SECONDS_MAX)):
            try:
                self.transact(next(NUMBERS))
            except KafkaException as exception:
                # Its transaction has timed out, or it has a successor.
                if exception.args[0].code() != KafkaError._FENCED:
                    emit("failed", self.name, exception.args[0])
                self.producer = self.new_instance()
            except TimeoutError:
                print(self.name, "is replaced, since its offset got no answer", file=sys.stderr)
                self.producer, self.owes_offset = self.new_instance(), True
            # No round counts until an offset gets through, so a broker that hangs fails the run.
            if not self.owes_offset:
                emit("fetched", self.index, self.committed_offset())
        self.producer = self.new_instance()
        self.consumer.close()

    def transact(self, transaction):
        producer, began = self.producer, time.monotonic()
        producer.begin_transaction()
        emit("began", transaction, self.index)
        try:
            self.write(transaction)
            ending = self.dice.choices(["commit", "abort", "fence", "crash"], [5, 3, 1, 1])[0]
            if ending != "abort":
                return self.commit(transaction, ending)
        except KafkaException as exception:
            if not exception.args[0].txn_requires_abort():
                raise
        try:
            persist(producer.abort_transaction)
        except KafkaException as exception:
            # If no coordinator answers in time, librdkafka aborts what may never have begun.
            is_late = time.monotonic() - began > TIMEOUT_MS / 1000
            is_unknown = exception.args[0].code() == KafkaError.INVALID_TXN_STATE
            if not (is_late and is_unknown) or self.last_offset == transaction:
                raise
            print(self.name, "is replaced, since its transaction never began", file=sys.stderr)
            self.producer = self.new_instance()
        emit("aborted", transaction)

    def write(self, transaction):
        for _ in range(self.dice.randrange(2, 12)):
            produce(self.producer, self.dice.randrange(len(topics)), self.dice, None, transaction)
        if self.dice.randrange(4) or self.owes_offset:
            self.send_offset(transaction)
        self.producer.flush()

    def send_offset(self, transaction):
        """Whatever its timeout, librdkafka can wait for ever on a coordinator that was fenced."""
        emit("offset", transaction)
        offsets = [TopicPartition(topics[0], 0, transaction)]
        group = self.consumer.consumer_group_metadata()
        sent = in_background(self.producer.send_offsets_to_transaction, offsets, group)
        sent.result(OFFSET_SECONDS_MAX)
        self.owes_offset, self.last_offset = False, transaction

    def commit(self, transaction, ending):
        producer = self.producer
        if ending == "fence":
            self.producer = self.new_instance()
        emit("committing", transaction)
        if ending == "crash":
            with suppress(KafkaException):
                producer.commit_transaction(self.dice.uniform(0, 0.01))
            self.producer = self.new_instance()
        else:
            persist(producer.commit_transaction)
            emit("committed", transaction)

    def committed_offset(self):
        """librdkafka asks for a stable one, so it waits for the markers."""
        while True:
            try:
                [found] = self.consumer.committed([TopicPartition(topics[0], 0)], TIMEOUT_MS / 1000)
                if not found.error:
                    return found.offset
                print(self.name, "has no offset yet:", found.error, file=sys.stderr)
            except KafkaException as exception:
                print(self.name, "has no offset yet:", exception, file=sys.stderr)
