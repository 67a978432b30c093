"""Writes 0, 1, 2... to each partition of a topic, idempotently, until standard input closes.

Usage: counting_producer.py ADDRESS TOPIC PARTITIONS

Prints `partition offset number` for each acknowledgement, and fails unless every record gets one.
"""

import select
import sys
from itertools import count

from confluent_kafka import Producer

UNACKNOWLEDGED_MAX = 500


def report(error, message):
    if error:
        sys.exit(f"a record failed: {error}")
    print(message.partition(), message.offset(), message.value().decode(), flush=True)


def main():
    address, topic, partitions = sys.argv[1:]
    producer = Producer(
        {
            "bootstrap.servers": address,
            "enable.idempotence": True,
            # Small batches keep several requests in flight when the broker dies.
            "batch.num.messages": 20,
            "linger.ms": 1,
            "reconnect.backoff.ms": 10,
            "reconnect.backoff.max.ms": 50,
            "retry.backoff.ms": 10,
            "retry.backoff.max.ms": 50,
        }
    )
    for number in count():
        if select.select([sys.stdin], [], [], 0)[0]:
            break
        for partition in range(int(partitions)):
            producer.produce(topic, str(number), partition=partition, on_delivery=report)
        while len(producer) > UNACKNOWLEDGED_MAX:
            producer.poll(0.1)
    if left := producer.flush(50):
        sys.exit(f"{left} records were never acknowledged")


if __name__ == "__main__":
    main()
