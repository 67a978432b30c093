//! An async client for Larch and Apache Kafka, on tokio.
//!
//! A [`Client`] finds the cluster and makes a [`Producer`], a [`TransactionalProducer`], a
//! [`Consumer`], a [`GroupConsumer`] or an [`Admin`], each of which follows leaders, reconnects and
//! retries. A [`Connection`] sends single requests.
//!
//! ```no_run
//! use larch_client::{Client, ClientConfig, ConsumerConfig, ProducerConfig, Record, Start};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect(ClientConfig::new("127.0.0.1:9092")).await?;
//!
//! let producer = client.producer(ProducerConfig::new()).await?;
//! let delivery = producer.send(Record::to("orders").key("42").value("paid")).await?;
//! println!("stored at {:?}", delivery.await?.offset);
//! producer.close().await?;
//!
//! let mut consumer = client.consumer(ConsumerConfig::new().stop_at_end(true));
//! consumer.assign_topic("orders", Start::Beginning).await?;
//! while let Some(record) = consumer.next().await? {
//!     println!("{:?}", record.value);
//! }
//! # Ok(()) }
//! ```
//!
//! Invariant: no reply makes this crate panic or allocate without a bound.
#![warn(missing_docs)]

mod admin;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod client;
mod config;
mod connection;
mod consumer;
mod coordinator;
mod error;
mod group;
mod metadata;
mod offsets;
mod producer;
mod retry;
mod trust;

pub use admin::{
    Admin, Candidates, ConfigEntry, ConfigSource, Group, GroupDescription, GroupMember,
    GroupProtocol, NewTopic, PartitionProducer, Progress, Quota, QuotaEntity, QuotaName, Rate,
    Reassignment, TopicDescription, TransactionDescription, TransactionalId, User,
};
pub use client::Client;
pub use config::{ClientConfig, Login, Tls};
pub use connection::Connection;
pub use consumer::{ConsumedRecord, Consumer, ConsumerConfig, Start};
pub use error::{Error, Result};
pub use group::{Assignment, GroupConfig, GroupConsumer, GroupEvent, Offsets};
pub use larch_protocol::admin::{
    Cluster as ClusterStatus, DamagedRange, Dir as LogDir, DirReplica, Node as ClusterNode,
    Outlook, PartitionMove, Scrub,
};
pub use larch_protocol::compression::Codec;
pub use larch_protocol::sasl::{Mechanism, Password, Scram};
pub use larch_protocol::{
    ErrorCode, LeaderEpoch, NodeId, Offset, PartitionIndex, ProducerEpoch, ProducerId, TopicId, acl,
};
pub use metadata::{Broker, Cluster, Partition, Topic};
pub use offsets::{Isolation, OffsetQuery};
pub use producer::{
    Ack, Acks, CommitError, Delivery, DeliveryError, Producer, ProducerConfig, Record, Transaction,
    TransactionConfig, TransactionalProducer, partition_for_key,
};
