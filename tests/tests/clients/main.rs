//! Other people's Kafka clients and tools, against Larch.

mod java;
mod kcat;
mod kills;
mod librdkafka;
mod python;
mod support;
