//! Kafka Streams, Connect and MirrorMaker 2 on three nodes. `tests/ecosystem` runs these.

mod connect;
mod jvm;
mod mirror_maker;
mod streams;
mod word_count;
