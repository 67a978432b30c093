//! Takes a transaction's outcome to its partitions.
//!
//! Invariant: a partition counts as done only once its marker is committed, or it has been deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use larch_coordinator::groups::{Groups, Within};
use larch_protocol::batch::{Admitted, Marker, Outcome};
use larch_protocol::{ErrorCode, NodeId, PartitionId, now_ms, topic_name};
use larch_storage::log::OpenTransaction;

use super::exchange::{self, Question};
use crate::broker::Broker;
use crate::replica::{self, Refusal, Replica};
use crate::shards;

const RETRY_MIN: Duration = Duration::from_millis(10);
const RETRY_MAX: Duration = Duration::from_millis(500);

/// Goes on until every partition has the marker.
pub(super) async fn deliver(broker: &Broker, marker: Marker, partitions: Vec<PartitionId>) {
    let (mut left, mut pause) = (BTreeSet::from_iter(partitions), RETRY_MIN);
    loop {
        let (image, mut by_leader) = (broker.image(), BTreeMap::<NodeId, Vec<_>>::new());
        left.retain(|&id| image.partition(id).is_some());
        for &id in &left {
            if let Some(leader) = image.partition(id).and_then(|it| it.leader) {
                by_leader.entry(leader).or_default().push(id);
            }
        }
        let ask = |(node, ids)| exchange::ask(broker, node, Question::Mark(marker, ids));
        let done: Vec<Result<Vec<PartitionId>, _>> = join_all(by_leader.into_iter().map(ask)).await;
        done.iter().flatten().flatten().for_each(|id| _ = left.remove(id));
        if left.is_empty() {
            return;
        }
        tokio::time::sleep(pause).await;
        pause = RETRY_MAX.min(pause * 2);
    }
}

/// Commits a marker in a partition that this broker leads. The offsets topic has records of its
/// groups in place of one.
pub(super) async fn write(broker: &Broker, id: PartitionId, marker: Marker) -> Result<(), Refusal> {
    let image = broker.image();
    let topic = &image.topic(id.topic).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?.name;
    if &**topic == topic_name::OFFSETS {
        let ended = Within { producer: marker.producer, serial: marker.serial };
        let settle = move |groups: &mut Groups, now| groups.settle(now, ended, marker.outcome);
        return Ok(shards::ask_firmly(broker, id.index, settle).await?);
    }
    let replica = replica::leading(broker, &image, topic, id.index.to_wire(), None)?;
    commit(broker, replica, marker.batch(now_ms())).await
}

/// Aborts a transaction in one partition, without its coordinator. If it has ended meanwhile, the
/// producer's next is left alone.
pub async fn abort_open(
    broker: &Broker,
    replica: Arc<Replica>,
    open: OpenTransaction,
) -> Result<(), Refusal> {
    let OpenTransaction { producer, epoch, last_serial: serial, first, .. } = open;
    let mut batch = Marker { producer, epoch, outcome: Outcome::Abort, serial }.batch(now_ms());
    batch.ends_only = Some(first);
    commit(broker, replica, batch).await
}

async fn commit(broker: &Broker, replica: Arc<Replica>, batch: Admitted) -> Result<(), Refusal> {
    if broker.replicas.is_winding_down() {
        return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into());
    }
    replica.append(batch).await?.committed().await
}
