//! Runs Larch, Apache Kafka and their clients as real processes, for the tests and the benchmark.
//!
//! Invariant: everything listens on loopback, every wait has a limit, and no child outlives the
//! process that started it. A failure here is a failed test, so functions panic with the cause.
#![warn(missing_docs)]

mod broker;
mod cluster;
pub mod faultfs;
pub mod http;
mod kafka;
mod larch;
pub mod librdkafka;
pub mod locate;
mod pki;
mod port;
mod process;
mod proxy;
pub mod raw;
pub mod tools;
mod unmounter;
mod wait;

pub use broker::{Broker, Transport};
pub use cluster::{Cluster, ClusterBuilder, Partition, UNHURRIED};
pub use kafka::{Kafka, KafkaBuilder, java_client_properties, java_peer, java_tool};
pub use larch::{Larch, LarchBuilder};
pub use locate::program;
pub use pki::Pki;
pub use port::Port;
pub use process::{Output, Process, Run};
pub use unmounter::Unmounter;
pub use wait::{PATIENCE, wait_for, wait_for_ok, wait_for_ok_within, wait_until, wait_within};
