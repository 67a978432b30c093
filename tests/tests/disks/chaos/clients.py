"""What the workload's clients share: its arguments, their settings, and the making of a record."""

import itertools
import sys
import time
import zlib

plain, tls, ca, seed, writers, *topics = sys.argv[1:]
BRISK = {
    "reconnect.backoff.ms": 50,
    "reconnect.backoff.max.ms": 300,
    "retry.backoff.ms": 50,
    "retry.backoff.max.ms": 300,
    "topic.metadata.refresh.interval.ms": 2000,
    "log_level": 2,
}
PLAIN = {**BRISK, "bootstrap.servers": plain}
TLS = {**BRISK, "bootstrap.servers": tls, "security.protocol": "ssl", "ssl.ca.location": ca}

# Of records and of transactions.
NUMBERS = itertools.count()


def emit(*fields):
    """Prints an event in one write, since several threads do."""
    sys.stdout.buffer.write(" ".join(map(str, fields)).encode() + b"\n")


def digest(key, value, timestamp, headers):
    return zlib.crc32(repr((key, value, timestamp, headers)).encode())


def produce(producer, partition, dice, report, transaction=""):
    number = next(NUMBERS)
    key, value = b"%d" % number, dice.randbytes(dice.randrange(1, 120))
    timestamp, headers = time.time_ns() // 10**6, [("h", dice.randbytes(2))]
    emit("sent", partition, number, digest(key, value, timestamp, headers), transaction)
    producer.produce(topics[partition], value, key, 0, report, timestamp=timestamp, headers=headers)
