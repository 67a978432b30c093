//! The cluster's metadata at one moment.
//!
//! Invariant: a clone shares everything, and a command copies only the topics and brokers that it
//! changes, so `Arc::ptr_eq` tells what is unchanged between two images.
//!
//! These types are also the snapshot's format: a change to their fields needs a new version of it.

mod broker;
mod partition;
mod rebuild;
mod security;
mod topic;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use larch_protocol::{BrokerEpoch, ClusterId, NodeId, PartitionId, ProducerId, TopicId};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use crate::Rejection;
use crate::error::rejection;

pub use broker::*;
pub use partition::*;
pub use rebuild::*;
pub use security::*;
pub use topic::*;

/// The cluster's metadata at one moment. The default is a cluster that has not been formed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Image {
    pub(crate) cluster: Cluster,
    pub(crate) brokers: Arc<BTreeMap<NodeId, Arc<Broker>>>,
    pub(crate) deleted: RedBlackTreeMapSync<TopicId, DeletedTopic>,
    pub(crate) security: Security,
    topics: RedBlackTreeMapSync<TopicId, Arc<Topic>>,
    /// Keyed by [`collision_key`].
    names: RedBlackTreeMapSync<String, TopicId>,
    partition_count: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub id: Option<ClusterId>,
    pub format_version: u16,
    pub last_broker_epoch: BrokerEpoch,
    pub next_producer_id: ProducerId,
    /// Rises when topics, or the brokers that they may be placed on, change. A plan takes effect
    /// only on the revision that it saw.
    pub topics_revision: u64,
}

impl Image {
    /// The cluster's id. It is all zeros before the cluster is formed, which no image from a
    /// [`Controller`](crate::Controller) is.
    pub fn cluster_id(&self) -> ClusterId {
        self.cluster.id.unwrap_or(ClusterId([0; 16]))
    }

    /// The newest format that nodes of this cluster may write or send.
    pub fn format_version(&self) -> u16 {
        self.cluster.format_version
    }

    /// Users, ACLs and quotas.
    pub fn security(&self) -> &Security {
        &self.security
    }

    /// A registered broker.
    pub fn broker(&self, node: NodeId) -> Option<&Arc<Broker>> {
        self.brokers.get(&node)
    }

    /// A broker, or Kafka's error for one that is not registered.
    pub fn registered(&self, node: NodeId) -> Result<&Broker, Rejection> {
        let missing = || rejection!(BROKER_ID_NOT_REGISTERED, "no broker has the id {node}");
        self.broker(node).map(Arc::as_ref).ok_or_else(missing)
    }

    /// The registered brokers, by id.
    pub fn brokers(&self) -> impl ExactSizeIterator<Item = &Arc<Broker>> {
        self.brokers.values()
    }

    /// The topic with this id.
    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    /// The topic with this name.
    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topic_colliding_with(name).filter(|topic| topic.name == name)
    }

    /// Every topic, by id.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = &Arc<Topic>> {
        self.topics.iter().map(|(_, topic)| topic)
    }

    /// A partition.
    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topic(id.topic)?.partition(id.index)
    }

    /// How many partitions all topics have together.
    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    /// Whether the topic was deleted, and some broker may still hold a replica of it.
    pub fn is_deleted(&self, id: TopicId) -> bool {
        self.deleted.contains_key(&id)
    }

    /// The topics for which [`is_deleted`](Self::is_deleted) holds.
    pub fn deleted_topics(&self) -> impl Iterator<Item = &DeletedTopic> {
        self.deleted.values()
    }

    /// Whether a replica is wiped, its broker fenced, or its directory out of service. One that
    /// has yet to be created could go to any directory, unless a rebuild has chosen.
    pub fn is_offline(&self, replica: &Replica) -> bool {
        let out_of_service = |broker: &Arc<Broker>| match replica.home() {
            _ if broker.fenced => true,
            Some(dir) => broker.dir(dir).is_none_or(LogDir::is_offline),
            None => broker.has_only_offline_dirs(),
        };
        replica.wiped || self.broker(replica.node).is_none_or(out_of_service)
    }

    /// Whether a replica's directory takes no records.
    pub fn is_full(&self, replica: &Replica) -> bool {
        let dir = self.broker(replica.node).zip(replica.dir).and_then(|(it, dir)| it.dir(dir));
        dir.is_some_and(|dir| dir.state == DirState::Full)
    }

    /// Whether no broker has changed between two images.
    pub fn has_same_brokers(&self, other: &Image) -> bool {
        Arc::ptr_eq(&self.brokers, &other.brokers)
    }

    pub(crate) fn topic_colliding_with(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topic(*self.names.get(&*collision_key(name))?)
    }

    /// Adds a topic, or replaces it under the same name and id.
    pub(crate) fn put_topic(&mut self, topic: impl Into<Arc<Topic>>) {
        let topic = topic.into();
        match self.topics.get(&topic.id) {
            Some(old) => self.partition_count -= old.partitions.len(),
            None => self.names.insert_mut(collision_key(&topic.name).into_owned(), topic.id),
        }
        self.partition_count += topic.partitions.len();
        self.topics.insert_mut(topic.id, topic);
    }

    /// Removes a topic that this image holds.
    pub(crate) fn remove_topic(&mut self, topic: &Topic) {
        self.topics.remove_mut(&topic.id);
        self.names.remove_mut(&*collision_key(&topic.name));
        self.partition_count -= topic.partitions.len();
    }

    /// Replaces a partition, raising its partition epoch, unless that would change nothing.
    pub(crate) fn put_partition(&mut self, id: PartitionId, mut partition: Partition) {
        if self.partition(id).is_some_and(|old| *old != partition)
            && let Some(topic) = self.topics.get_mut(&id.topic)
        {
            partition.partition_epoch = partition.partition_epoch.saturating_add(1);
            Arc::make_mut(topic).partitions[id.index.0 as usize] = partition;
        }
    }

    /// Takes a broker off a tombstone, which goes with the last of them.
    pub(crate) fn stop_awaiting(&mut self, topic: TopicId, node: NodeId) {
        let Some(tombstone) = self.deleted.get_mut(&topic) else { return };
        tombstone.awaiting.remove(&node);
        if tombstone.awaiting.is_empty() {
            self.deleted.remove_mut(&topic);
        }
    }

    pub(crate) fn remove_broker(&mut self, node: NodeId) {
        Arc::make_mut(&mut self.brokers).remove(&node);
    }

    pub(crate) fn put_broker(&mut self, broker: Broker) {
        if self.broker(broker.id).is_none_or(|old| **old != broker) {
            Arc::make_mut(&mut self.brokers).insert(broker.id, Arc::new(broker));
        }
    }
}

/// Kafka's metric names cannot tell `.` from `_`, so it allows one topic per such spelling.
fn collision_key(name: &str) -> Cow<'_, str> {
    if name.contains('.') { name.replace('.', "_").into() } else { name.into() }
}

/// An image without its indexes.
#[derive(Serialize, Deserialize)]
struct Stored {
    cluster: Cluster,
    brokers: Vec<Arc<Broker>>,
    topics: Vec<Arc<Topic>>,
    deleted_topics: Vec<DeletedTopic>,
    security: Security,
}

impl From<Image> for Stored {
    fn from(image: Image) -> Stored {
        Stored {
            cluster: image.cluster,
            brokers: image.brokers().cloned().collect(),
            topics: image.topics().cloned().collect(),
            deleted_topics: image.deleted_topics().cloned().collect(),
            security: image.security,
        }
    }
}

impl From<Stored> for Image {
    fn from(stored: Stored) -> Image {
        let mut image = Image {
            cluster: stored.cluster,
            brokers: Arc::new(stored.brokers.into_iter().map(|it| (it.id, it)).collect()),
            deleted: stored.deleted_topics.into_iter().map(|it| (it.id, it)).collect(),
            security: stored.security,
            ..Image::default()
        };
        stored.topics.into_iter().for_each(|topic| image.put_topic(topic));
        image
    }
}
