"""Writes records with a Python client in each codec, and reads them back with the same client.

Standard input is a JSON job: `client`, `address`, `ca` (or null), `codecs` and `records`. A codec's
topic has the codec's name. Standard output is a JSON object with the records read from each.
A record is [timestamp, key, value, [[name, value], ...]], and bytes are lists of numbers.
"""

import json
import sys
from itertools import islice

TIMEOUT_S = 60


def convert(record, to):
    """Converts a record's keys and values between lists and bytes, leaving nulls alone."""

    def field(value):
        return None if value is None else to(value)

    timestamp, key, value, headers = record
    return timestamp, field(key), field(value), [(name, field(v)) for name, v in headers or []]


def confluent_kafka(address, ca, codec, records):
    from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

    config = {"bootstrap.servers": address}
    if ca:
        config |= {"security.protocol": "ssl", "ssl.ca.location": ca}

    errors = []
    producer = Producer(config | {"compression.type": codec})
    for timestamp, key, value, headers in records:
        producer.produce(
            codec,
            value,
            key,
            timestamp=timestamp,
            headers=headers,
            on_delivery=lambda error, _: errors.append(error),
        )
    producer.flush(TIMEOUT_S)
    assert errors == [None] * len(records), errors

    # The client insists on a group's name, but joins no group when it is assigned a partition.
    consumer = Consumer(config | {"group.id": "unused", "enable.auto.commit": False})
    consumer.assign([TopicPartition(codec, 0, OFFSET_BEGINNING)])
    messages = consumer.consume(len(records), TIMEOUT_S)
    consumer.close()
    assert not any(m.error() for m in messages), [m.error() for m in messages]
    return [(m.timestamp()[1], m.key(), m.value(), m.headers()) for m in messages]


def kafka_python(address, ca, codec, records):
    from kafka import KafkaConsumer, KafkaProducer, TopicPartition

    config = {"bootstrap_servers": address}
    if ca:
        config |= {"security_protocol": "SSL", "ssl_cafile": ca}

    producer = KafkaProducer(compression_type=None if codec == "none" else codec, **config)
    sent = [
        producer.send(codec, value, key, headers, timestamp_ms=timestamp)
        for timestamp, key, value, headers in records
    ]
    offsets = [future.get(TIMEOUT_S).offset for future in sent]
    producer.close()
    assert offsets == list(range(len(records))), offsets

    consumer = KafkaConsumer(
        auto_offset_reset="earliest", consumer_timeout_ms=TIMEOUT_S * 1000, **config
    )
    consumer.assign([TopicPartition(codec, 0)])
    messages = list(islice(consumer, len(records)))
    consumer.close()
    return [(m.timestamp, m.key, m.value, m.headers) for m in messages]


def main():
    job = json.load(sys.stdin)
    client = {"confluent-kafka": confluent_kafka, "kafka-python": kafka_python}[job["client"]]
    records = [convert(record, bytes) for record in job["records"]]
    read = {
        codec: [convert(r, list) for r in client(job["address"], job["ca"], codec, records)]
        for codec in job["codecs"]
    }
    json.dump(read, sys.stdout)


if __name__ == "__main__":
    main()
