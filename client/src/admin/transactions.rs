//! Transactions as their coordinators and their partitions see them, and aborting one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use larch_protocol::wire::describe_producers_request::TopicRequest;
use larch_protocol::wire::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use larch_protocol::wire::{
    DescribeProducersRequest, DescribeTransactionsRequest, ListTransactionsRequest,
    WriteTxnMarkersRequest,
};
use larch_protocol::{
    ErrorCode, NodeId, Offset, PartitionIndex, ProducerEpoch, ProducerId, message,
};

use super::Admin;
use crate::coordinator::Coordinator;
use crate::error::{check, left_out};
use crate::group::assignment_of;
use crate::producer::take_over;
use crate::{Assignment, Connection, Error, Result};

/// A transactional id as a list shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionalId {
    /// The id.
    pub id: String,
    /// The state of its last transaction in Kafka's words, such as `Ongoing` or `CompleteCommit`.
    pub state: String,
    /// The producer id that stands for it in the logs.
    pub producer_id: Option<ProducerId>,
    /// The broker that coordinates it.
    pub coordinator: Option<NodeId>,
}

/// A transactional id with its transaction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionDescription {
    /// The id.
    pub summary: TransactionalId,
    /// The epoch of the producer that has it now.
    pub producer_epoch: Option<ProducerEpoch>,
    /// How long a transaction may stay open.
    pub timeout: Duration,
    /// When the open transaction began, in milliseconds since 1970.
    pub started_ms: Option<i64>,
    /// The partitions in which it has yet to end.
    pub partitions: Assignment,
}

/// An idempotent or transactional producer, as one partition remembers it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionProducer {
    /// Its id.
    pub producer_id: ProducerId,
    /// Its last epoch here.
    pub producer_epoch: ProducerEpoch,
    /// The sequence number of its last record in that epoch.
    pub last_sequence: Option<u32>,
    /// The time of its last batch, in milliseconds since 1970.
    pub last_timestamp: Option<i64>,
    /// The first offset of its open transaction. Readers of committed records stop there.
    pub transaction_start: Option<Offset>,
    /// What a marker for it must carry.
    coordinator_epoch: i32,
}

impl TransactionalId {
    /// Whether it has a transaction that is undecided, or decided and not yet ended everywhere.
    pub fn is_open(&self) -> bool {
        self.is_undecided() || self.state.starts_with("Prepare")
    }

    /// Whether it has a transaction that can still commit or abort.
    pub fn is_undecided(&self) -> bool {
        self.state == "Ongoing"
    }
}

impl Admin {
    /// Every transactional id, in order. Each live broker must answer.
    pub async fn transactions(&self) -> Result<Vec<TransactionalId>> {
        self.gather(|id| self.transactions_on(id), |it| it.id.clone()).await
    }

    /// A transactional id's state, and the partitions of its open transaction.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription> {
        let coordinator = &Coordinator::of_transactions(&self.client, id)?;
        let request = &message!(DescribeTransactionsRequest { transactional_ids: vec![id.into()] });
        let describe = |connection: Connection| async move {
            let reply = connection.send(request).await?;
            let it = coordinator.only(&connection, &reply.transaction_states)?;
            if it.error_code == ErrorCode::TRANSACTIONAL_ID_NOT_FOUND.0 {
                let address = connection.address().to_owned();
                return Err(Error::NoSuchTransactionalId { address, id: id.to_owned() });
            }
            coordinator.check(&connection, it.error_code)?;
            let summary = TransactionalId {
                id: id.to_owned(),
                state: it.transaction_state.to_string(),
                producer_id: ProducerId::from_wire(it.producer_id),
                coordinator: coordinator.id(),
            };
            let topics = it.topics.iter().map(|it| (it.topic.as_str(), &it.partitions[..]));
            Ok(TransactionDescription {
                producer_epoch: ProducerEpoch::from_wire(it.producer_epoch),
                timeout: Duration::from_millis(it.transaction_timeout_ms.try_into().unwrap_or(0)),
                // Apache Kafka goes on giving the start of a transaction that has ended.
                started_ms: time(it.transaction_start_time_ms).filter(|_| summary.is_open()),
                partitions: assignment_of(topics),
                summary,
            })
        };
        coordinator.ask(describe).await
    }

    /// Fences the producer that has a transactional id, and waits until its transaction has ended.
    /// That aborts it, unless its commit came first.
    pub async fn fence_producer(&self, id: &str) -> Result<()> {
        // The description keeps a mistyped id from being created.
        let timeout = self.describe_transaction(id).await?.timeout;
        take_over(&Coordinator::of_transactions(&self.client, id)?, timeout, None).await.map(drop)
    }

    /// The producers that a partition's leader remembers, by id.
    pub async fn producers(
        &self,
        topic: &str,
        partition: PartitionIndex,
    ) -> Result<Vec<PartitionProducer>> {
        let asking = || async {
            producers_at(&self.leader(topic, partition).await?, topic, partition).await
        };
        self.client.retry(asking).await
    }

    /// Aborts the transaction that starts at `offset` in this partition alone, behind its
    /// coordinator's back. It is for one that no coordinator knows: any other **may commit in part**.
    pub async fn abort_in_partition(
        &self,
        topic: &str,
        partition: PartitionIndex,
        offset: Offset,
    ) -> Result<()> {
        let ordered = AtomicBool::new(false);
        // Each attempt looks first, so that a repeat cannot end the producer's next transaction.
        let aborting = || async {
            let leader = self.leader(topic, partition).await?;
            let producers = producers_at(&leader, topic, partition).await?;
            match producers.iter().find(|it| it.transaction_start == Some(offset)) {
                Some(producer) => {
                    ordered.store(true, Ordering::Relaxed);
                    write_abort(&leader, topic, partition, producer).await
                }
                None if ordered.load(Ordering::Relaxed) => Ok(()),
                None => Err(Error::NoSuchTransaction { topic: topic.into(), partition, offset }),
            }
        };
        self.client.retry(aborting).await
    }

    async fn transactions_on(&self, id: NodeId) -> Result<Vec<TransactionalId>> {
        let connection = self.client.broker(id).await?;
        let reply = connection.send(&ListTransactionsRequest::default()).await?;
        check(connection.address(), "its transactions", reply.error_code, None)?;
        let listed = reply.transaction_states.iter().map(|it| TransactionalId {
            id: it.transactional_id.to_string(),
            state: it.transaction_state.to_string(),
            producer_id: ProducerId::from_wire(it.producer_id),
            coordinator: Some(id),
        });
        Ok(listed.collect())
    }
}

async fn producers_at(
    leader: &Connection,
    topic: &str,
    partition: PartitionIndex,
) -> Result<Vec<PartitionProducer>> {
    let partition_indexes = vec![partition.to_wire()];
    let topics = vec![message!(TopicRequest { name: topic.into(), partition_indexes })];
    let reply = leader.send(&message!(DescribeProducersRequest { topics })).await?;
    let (from, subject) = (leader.address(), format!("{topic}:{partition}"));
    let result = reply.topics.first().and_then(|topic| topic.partitions.first());
    let result = result.ok_or_else(|| left_out(from, &subject))?;
    check(from, &subject, result.error_code, result.error_message.as_deref())?;
    let mut producers = Vec::from_iter(result.active_producers.iter().filter_map(|it| {
        Some(PartitionProducer {
            producer_id: ProducerId::from_wire(it.producer_id)?,
            producer_epoch: ProducerEpoch::from_wire(it.producer_epoch.try_into().ok()?)?,
            last_sequence: it.last_sequence.try_into().ok(),
            last_timestamp: time(it.last_timestamp),
            transaction_start: Offset::from_wire(it.current_txn_start_offset),
            coordinator_epoch: it.coordinator_epoch.max(0),
        })
    }));
    producers.sort_by_key(|it| it.producer_id);
    Ok(producers)
}

async fn write_abort(
    leader: &Connection,
    topic: &str,
    partition: PartitionIndex,
    producer: &PartitionProducer,
) -> Result<()> {
    let partition_indexes = vec![partition.to_wire()];
    let markers = vec![message!(WritableTxnMarker {
        producer_id: producer.producer_id.to_wire(),
        producer_epoch: producer.producer_epoch.to_wire(),
        transaction_result: false,
        topics: vec![message!(WritableTxnMarkerTopic { name: topic.into(), partition_indexes })],
        coordinator_epoch: producer.coordinator_epoch,
    })];
    let reply = leader.send(&message!(WriteTxnMarkersRequest { markers })).await?;
    let (from, subject) = (leader.address(), format!("{topic}:{partition}"));
    let result = reply.markers.first().and_then(|it| it.topics.first()?.partitions.first());
    check(from, &subject, result.ok_or_else(|| left_out(from, &subject))?.error_code, None)
}

fn time(ms: i64) -> Option<i64> {
    (ms >= 0).then_some(ms)
}
