//! Runs the group coordinator: one shard for each partition of the offsets topic that this broker
//! leads.
//!
//! Invariant: a shard's state is its log's, plus records on their way there. No answer leaves
//! before those are committed, and after any doubt about a write the state is thrown away.

mod load;
pub mod metrics;
mod shard;
mod topic;

use std::sync::{Arc, Weak};
use std::time::Duration;

use larch_controller::Image;
use larch_coordinator::groups::{Answer, Catalog, Groups, Waiter};
use larch_coordinator::{Now, partition_for};
use larch_protocol::{ErrorCode, PartitionIndex};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

pub use topic::{PARTITIONS, TOPIC, find};

use crate::broker::Broker;
use shard::Job;

/// Most loads are over before a client would have tried again, so a request waits this long.
const LOAD_PATIENCE: Duration = Duration::from_millis(500);

pub struct Coordinator {
    /// By partition: the way to its shard, while that serves.
    inboxes: Vec<watch::Sender<Option<mpsc::Sender<Job>>>>,
    /// The topics, and the last image that they were compared with.
    catalog: Mutex<(Weak<Image>, Arc<Catalog>)>,
}

impl Default for Coordinator {
    fn default() -> Self {
        let inboxes = (0..PARTITIONS).map(|_| watch::Sender::new(None)).collect();
        Coordinator { inboxes, catalog: Mutex::default() }
    }
}

/// Serves each partition whenever this broker leads it.
pub async fn run(broker: Arc<Broker>) {
    JoinSet::from_iter(shards().map(|index| shard::run(broker.clone(), index))).join_all().await;
}

pub fn shards() -> impl Iterator<Item = PartitionIndex> {
    (0..PARTITIONS).map(PartitionIndex)
}

pub fn shard_of(group: &str) -> PartitionIndex {
    PartitionIndex(partition_for(group, PARTITIONS))
}

/// Runs `step` on a shard's groups, and gives its result once all that it saw is committed.
pub async fn ask<T: Send + 'static>(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut Groups, Now) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    let (reply, replied) = oneshot::channel();
    let job: Job = Box::new(move |desk, now| {
        let result = step(&mut desk.groups, now);
        desk.hold(reply, result);
    });
    submit(broker, shard, job, replied).await
}

/// As [`ask`], for a request that the groups answer when they are ready.
pub async fn wait_for(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut Groups, Now, Waiter) + Send + 'static,
) -> Result<Answer, ErrorCode> {
    let (reply, replied) = oneshot::channel();
    let job: Job = Box::new(move |desk, now| {
        let waiter = desk.enlist(reply);
        step(&mut desk.groups, now, waiter);
    });
    submit(broker, shard, job, replied).await
}

async fn submit<T>(
    broker: &Broker,
    shard: PartitionIndex,
    job: Job,
    replied: oneshot::Receiver<T>,
) -> Result<T, ErrorCode> {
    let inboxes = broker.groups.inboxes[shard.0 as usize].subscribe();
    if inboxes.borrow().is_none() && topic::is_meant_to_lead(broker, shard) {
        let served = crate::watching::until(inboxes.clone(), Option::is_some);
        let loaded = tokio::time::timeout(LOAD_PATIENCE, served).await.map(drop);
        loaded.map_err(|_| ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
    }
    let inbox = inboxes.borrow().clone().ok_or(ErrorCode::NOT_COORDINATOR)?;
    // A shard that stops drops all that it holds.
    inbox.send(job).await.map_err(|_| ErrorCode::NOT_COORDINATOR)?;
    replied.await.map_err(|_| ErrorCode::NOT_COORDINATOR)
}

/// The topics as they are now. It is the same `Arc` for as long as they are the same.
fn catalog(broker: &Broker) -> Arc<Catalog> {
    let (compared, catalog) = &mut *broker.groups.catalog.lock();
    // Read under the lock, so that the catalog never goes back.
    let image = broker.image();
    if compared.as_ptr() != Arc::as_ptr(&image) {
        *compared = Arc::downgrade(&image);
        let topics = || image.topics().map(|it| (&*it.name, it.id, it.partitions.len() as u32));
        let is_same = image.topics().len() == catalog.topics().len()
            && topics().all(|(name, id, count)| catalog.topic(name) == Some((id, count)));
        if !is_same {
            *catalog = Arc::new(topics().collect());
        }
    }
    catalog.clone()
}
