"""Sends a record with each line's properties, and prints `sent` or why the broker refused."""

import json
import sys

from confluent_kafka import KafkaError, Producer


def send(properties):
    heard = []

    def hear(error):
        # After a mere disconnect, the client tries again.
        if error.code() == KafkaError._AUTHENTICATION or "alert" in error.str():
            heard.append(error.str())
        else:
            print(error, file=sys.stderr)

    producer = Producer(properties, error_cb=hear)
    producer.produce("t", b"hello", on_delivery=lambda error, _: heard.append(error or "sent"))
    while not heard:
        producer.poll(0.05)
    producer.purge()
    producer.flush()
    return heard[0]


for line in sys.stdin:
    print(repr(send(json.loads(line))))
