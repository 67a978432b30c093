"""Writes a committed, an aborted and another committed record. Usage: BROKERS TOPIC"""

import sys

from confluent_kafka import Producer

brokers, topic = sys.argv[1:]
producer = Producer({"bootstrap.servers": brokers, "transactional.id": topic})
producer.init_transactions()
for value, end in [
    ("first", producer.commit_transaction),
    ("aborted", producer.abort_transaction),
    ("last", producer.commit_transaction),
]:
    producer.begin_transaction()
    producer.produce(topic, value)
    producer.flush()
    end()
