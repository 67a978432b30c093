//! Runs a coordinator: one shard for each partition of its internal topic that this broker leads.
//!
//! Invariant: a shard's state is its log's, plus records on their way there. No answer leaves
//! before those are committed, and after any doubt about a write the state is thrown away.

mod load;
mod serve;
mod topic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use larch_coordinator::{BadRecord, Now, Waiter, partition_for};
use larch_protocol::{ErrorCode, PartitionIndex};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

pub use serve::Desk;
pub use topic::{PARTITIONS, find};

use crate::broker::Broker;
use serve::Job;
use topic::Term;

/// Most loads are over before a client would have tried again, so a request waits this long.
const LOAD_PATIENCE: Duration = Duration::from_millis(500);

/// A coordinator's state machine.
pub trait Machine: Sized + Send + 'static {
    const TOPIC: &str;
    /// What it keeps, for the log.
    const KEEPS: &str;
    type Store: Default + Send;
    /// What a [`Waiter`] gets.
    type Answer: Send + 'static;

    fn shards(broker: &Broker) -> &Shards<Self>;
    fn replay(store: &mut Self::Store, key: &[u8], value: Option<&[u8]>) -> Result<(), BadRecord>;
    fn take_over(broker: &Broker, store: Self::Store, now: Now) -> Self;
    fn deadline(&self) -> Option<Instant>;
    /// Comes before each round of requests.
    fn begin_round(&mut self, _broker: &Broker, _now: Now) {}
    /// Comes after it: lets time pass, and hands the machine's output to its desk.
    fn end_round(desk: &mut Desk<Self>, broker: &Arc<Broker>, now: Now);
}

/// By partition: the way to its shard, while that serves.
pub struct Shards<M: Machine>(Vec<watch::Sender<Option<mpsc::Sender<Job<M>>>>>);

impl<M: Machine> Default for Shards<M> {
    fn default() -> Self {
        Shards(all().map(|_| watch::Sender::new(None)).collect())
    }
}

/// Serves each partition whenever this broker leads it.
pub async fn run<M: Machine>(broker: Arc<Broker>) {
    JoinSet::from_iter(all().map(|index| serve::run::<M>(broker.clone(), index))).join_all().await;
}

pub fn all() -> impl Iterator<Item = PartitionIndex> {
    (0..PARTITIONS).map(PartitionIndex)
}

/// The shard of a group or a transactional id.
pub fn shard_of(name: &str) -> PartitionIndex {
    PartitionIndex(partition_for(name, PARTITIONS))
}

/// Runs `step` on a shard's machine, and gives its result once all that it saw is committed.
pub async fn ask<M: Machine, T: Send + 'static>(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut M, Now) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    submit(broker, shard, move |desk, now, reply| {
        let result = step(&mut desk.machine, now);
        desk.hold(reply, result);
    })
    .await
}

/// As [`ask`], but something is written even if the step changes nothing. So the result cannot come
/// from a coordinator that has been replaced and does not know it.
pub async fn ask_firmly<M: Machine, T: Send + 'static>(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut M, Now) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    submit(broker, shard, move |desk, now, reply| {
        let result = step(&mut desk.machine, now);
        desk.hold(reply, result);
        desk.must_write = true;
    })
    .await
}

/// As [`ask_firmly`], for a read. A shard that has too few replicas to write still answers it.
pub async fn ask_latest<M: Machine, T: Send + 'static>(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut M, Now) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    let replica = Term::now(broker, M::TOPIC, shard).and_then(|term| term.replica().ok());
    match replica.is_some_and(|it| it.is_short()) {
        true => ask(broker, shard, step).await,
        false => ask_firmly(broker, shard, step).await,
    }
}

/// As [`ask`], for a request that the machine answers when it is ready.
pub async fn wait_for<M: Machine>(
    broker: &Broker,
    shard: PartitionIndex,
    step: impl FnOnce(&mut M, Now, Waiter) + Send + 'static,
) -> Result<M::Answer, ErrorCode> {
    submit(broker, shard, move |desk, now, reply| {
        let waiter = desk.enlist(reply);
        step(&mut desk.machine, now, waiter);
    })
    .await
}

async fn submit<M: Machine, T: Send + 'static>(
    broker: &Broker,
    shard: PartitionIndex,
    job: impl FnOnce(&mut Desk<M>, Now, oneshot::Sender<T>) + Send + 'static,
) -> Result<T, ErrorCode> {
    let inboxes = M::shards(broker).0.get(shard.0 as usize);
    let inboxes = inboxes.ok_or(ErrorCode::NOT_COORDINATOR)?.subscribe();
    if inboxes.borrow().is_none() && topic::is_meant_to_lead(broker, M::TOPIC, shard) {
        let served = crate::watching::until(inboxes.clone(), Option::is_some);
        let loaded = tokio::time::timeout(LOAD_PATIENCE, served).await.map(drop);
        loaded.map_err(|_| ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
    }
    let inbox = inboxes.borrow().clone().ok_or(ErrorCode::NOT_COORDINATOR)?;
    let (reply, replied) = oneshot::channel();
    // A shard that stops drops all that it holds.
    let sent = inbox.send(Box::new(move |desk, now| job(desk, now, reply))).await;
    sent.map_err(|_| ErrorCode::NOT_COORDINATOR)?;
    replied.await.map_err(|_| ErrorCode::NOT_COORDINATOR)
}
