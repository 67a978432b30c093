//! The replicas that this broker serves, kept in step with the metadata.
//!
//! Invariant: a replica is served only from the directory that the metadata names, and only under
//! the leader epoch that the metadata gives. No epoch outlives the log that it was begun on.

mod follow;
mod leader;
pub mod place;
mod reconcile;
mod route;

use std::collections::HashMap;
use std::sync::Arc;

use larch_controller::topic_config::TopicSettings;
use larch_controller::{Image, Partition, Topic};
use larch_protocol::{ErrorCode, LeaderEpoch, PartitionId, PartitionIndex};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub use follow::follow_metadata;
pub use leader::{Refusal, Replica};
pub use route::Written;

use crate::broker::Broker;
use crate::dirs::DirRun;

#[derive(Default)]
pub struct Replicas {
    /// The one that last led each partition. It stays after its log has closed.
    served: RwLock<HashMap<PartitionId, Arc<Replica>>>,
    homes: Mutex<place::Homes>,
    /// Sent after each round of changes in a directory.
    progress: watch::Sender<()>,
}

impl Replicas {
    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.served.read().get(&id).cloned()
    }
}

/// The replica that leads a partition here, or the code that sends the client elsewhere.
/// `believed` is the leader epoch that the client knows, if it says.
pub fn leading(
    broker: &Broker,
    image: &Image,
    topic: &str,
    index: i32,
    believed: Option<LeaderEpoch>,
) -> Result<Arc<Replica>, ErrorCode> {
    let find = || {
        let (topic, index) = (image.topic_named(topic)?, PartitionIndex::from_wire(index)?);
        Some((PartitionId { topic: topic.id, index }, topic.partition(index)?))
    };
    let (id, partition) = find().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
    match broker.replicas.get(id).filter(|replica| replica.leads(partition)) {
        None if is_lost(broker, id, partition) => Err(ErrorCode::KAFKA_STORAGE_ERROR),
        None => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        Some(replica) => match believed.map(|epoch| epoch.cmp(&partition.leader_epoch)) {
            Some(std::cmp::Ordering::Less) => Err(ErrorCode::FENCED_LEADER_EPOCH),
            Some(std::cmp::Ordering::Greater) => Err(ErrorCode::UNKNOWN_LEADER_EPOCH),
            _ => Ok(replica),
        },
    }
}

/// Whether this broker's replica cannot be served until a disk or an operator does something.
pub fn is_lost(broker: &Broker, id: PartitionId, partition: &Partition) -> bool {
    match partition.replica(broker.node()).map(|replica| replica.dir) {
        None => false,
        Some(None) => broker.dirs.all().iter().all(|dir| dir.run.is_none()),
        Some(Some(dir)) => broker.dirs.run(dir).is_none_or(|run| !run.dir.expects(id)),
    }
}

/// After a move's commit, waits until `target` has taken over from `source`, or cannot.
pub async fn handed_over(broker: &Broker, source: &Replica, target: &DirRun) {
    let (mut progress, id) = (broker.replicas.progress.subscribe(), source.log.name().id);
    let is_wanted = || {
        let image = broker.image();
        let replica = image.partition(id).and_then(|it| it.replica(broker.node()));
        replica.is_some_and(|it| it.dir == Some(target.id()))
    };
    while source.is_paused() && is_wanted() {
        tokio::select! {
            _ = progress.changed() => {}
            () = target.threads.stopped() => return,
        }
    }
}

/// Waits until each replica here of the topics that are `wanted` is served as the metadata says,
/// or is lost, and until those that were deleted are gone from the disks.
pub async fn settled(broker: &Broker, wanted: impl Fn(&str) -> bool) {
    let (mut progress, mut dirs) = (broker.replicas.progress.subscribe(), broker.dirs.subscribe());
    let is_settled = |topic: &Topic| {
        let settings = TopicSettings::resolve(topic, &broker.topic_defaults);
        topic.partitions_with_ids().all(|(id, partition)| {
            let current = |it: Arc<Replica>| it.leads(partition) && it.settings() == settings;
            partition.replica(broker.node()).is_none()
                || broker.replicas.get(id).is_some_and(current)
                || is_lost(broker, id, partition)
        })
    };
    loop {
        let (image, statuses) = (broker.image(), dirs.borrow_and_update().clone());
        let mut held = statuses.iter().flat_map(|dir| &dir.run).flat_map(|run| run.dir.replicas());
        if image.topics().filter(|topic| wanted(&topic.name)).all(|topic| is_settled(topic))
            && held.all(|it| !wanted(&it.topic) || image.topic(it.id.topic).is_some())
        {
            return;
        }
        tokio::select! {
            _ = progress.changed() => {}
            Ok(()) = dirs.changed() => {}
        }
    }
}
