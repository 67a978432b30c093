"""A group member on confluent-kafka or kafka-python; see tests/tests/groups/member.rs."""

import logging
import signal
import sys
import threading

client, protocol, brokers, group, topic, name = sys.argv[1:]


def confluent_kafka():
    from confluent_kafka import Consumer

    config = {
        "bootstrap.servers": brokers,
        "client.id": name,
        "group.id": group,
        "group.protocol": protocol,
        "auto.offset.reset": "earliest",
        "auto.commit.interval.ms": 100,
    }
    if protocol == "classic":
        config["heartbeat.interval.ms"] = 300
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    consumer = Consumer(config)
    consumer.subscribe([topic])
    while not stop.is_set():
        record = consumer.poll(0.1)
        if record is None:
            continue
        if record.error():
            print(record.error(), file=sys.stderr)
        else:
            print(record.partition(), record.offset(), record.value().decode(), flush=True)
    consumer.close()


def kafka_python():
    from kafka import KafkaConsumer

    logging.basicConfig(level=logging.INFO)

    consumer = KafkaConsumer(
        topic,
        bootstrap_servers=brokers.split(","),
        client_id=name,
        group_id=group,
        auto_offset_reset="earliest",
        auto_commit_interval_ms=100,
        heartbeat_interval_ms=300,
    )
    # It can lose its assignment if a poll times out during a join, so no poll may time out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        for record in consumer:
            print(record.partition, record.offset, record.value.decode(), flush=True)
    finally:
        consumer.close()


{"confluent-kafka": confluent_kafka, "kafka-python": kafka_python}[client]()
