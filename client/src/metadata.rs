//! The cluster as one Metadata reply shows it. Nothing here keeps the reply's frame alive.

use std::collections::HashMap;

use larch_protocol::wire::MetadataResponse;
use larch_protocol::wire::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use larch_protocol::{ErrorCode, LeaderEpoch, NodeId, PartitionIndex, TopicId, topic_name};

use crate::error::{check, left_out};
use crate::{Error, Result};

/// Forgetting costs at most a request to an old leader, which refuses it.
const TOPICS_REMEMBERED_MAX: usize = 10_000;

/// The live brokers of a cluster.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// The cluster's id.
    pub id: Option<String>,
    /// The broker that takes admin requests.
    pub controller: Option<NodeId>,
    /// The brokers, by id.
    pub brokers: Vec<Broker>,
}

/// One broker.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Broker {
    /// Its node id.
    pub id: NodeId,
    /// The `host:port` that it advertises for the listener in use.
    pub address: String,
    /// Its rack.
    pub rack: Option<String>,
}

/// A topic and where its partitions are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// Its id, if the broker is new enough to have one.
    pub id: Option<TopicId>,
    /// Whether the cluster keeps it for itself.
    pub internal: bool,
    /// Every partition, in order from 0. There is at least one.
    pub partitions: Vec<Partition>,
}

/// Where one partition is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition {
    /// Its number.
    pub index: PartitionIndex,
    /// Its leader, if it has one now.
    pub leader: Option<NodeId>,
    /// Rises with each change of leader.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The brokers that hold it, the preferred leader first.
    pub replicas: Vec<NodeId>,
    /// The replicas that are in sync.
    pub isr: Vec<NodeId>,
}

impl Topic {
    /// The partition with this number.
    pub fn partition(&self, index: PartitionIndex) -> Result<&Partition> {
        self.partitions.get(index.0 as usize).ok_or_else(|| Error::NoSuchPartition {
            topic: self.name.clone(),
            partition: index,
            partitions: self.partitions.len(),
        })
    }

    /// The leader of a partition, or the reason why there is none.
    pub fn leader(&self, partition: PartitionIndex) -> Result<NodeId> {
        let none = || Error::NoLeader { topic: self.name.clone(), partition };
        self.partition(partition)?.leader.ok_or_else(none)
    }
}

pub(crate) fn check_name(topic: &str) -> Result<()> {
    topic_name::check(topic).map_err(|cause| Error::Invalid(format!("topic {topic:?}: {cause}")))
}

/// One broker's answer.
pub(crate) struct Metadata {
    pub from: String,
    pub cluster: Cluster,
    pub topics: Vec<(String, Result<Topic>)>,
}

impl Metadata {
    pub fn from_wire(from: &str, reply: MetadataResponse) -> Metadata {
        let mut brokers: Vec<_> = reply.brokers.iter().filter_map(broker).collect();
        brokers.sort_by_key(|broker| broker.id);
        let named = |wire: &MetadataResponseTopic| {
            let name = wire.name.as_ref()?.to_string();
            Some((name.clone(), topic(from, name, wire)))
        };
        Metadata {
            from: from.to_owned(),
            cluster: Cluster {
                id: reply.cluster_id.as_ref().map(ToString::to_string),
                controller: NodeId::from_wire(reply.controller_id),
                brokers,
            },
            topics: reply.topics.iter().filter_map(named).collect(),
        }
    }

    pub fn topic(&self, name: &str) -> Result<Topic> {
        let found = self.topics.iter().find(|(listed, _)| listed == name);
        found.ok_or_else(|| left_out(&self.from, format_args!("topic {name:?}")))?.1.clone()
    }
}

/// The newest that any broker has said of each topic that was asked about by name.
#[derive(Debug, Default)]
pub(crate) struct Newest(HashMap<String, Topic>);

impl Newest {
    /// Puts the newer of two views of each partition into `topic`, and remembers the result. A broker
    /// that is cut off from its cluster goes on naming old leaders.
    pub fn merge(&mut self, topic: &mut Topic) {
        // A topic that is created again starts its epochs again, and only its id tells.
        let same = |known: &&Topic| known.id.is_some() && known.id == topic.id;
        if let Some(known) = self.0.get(&topic.name).filter(same) {
            for (told, known) in topic.partitions.iter_mut().zip(&known.partitions) {
                if told.leader_epoch.is_some() && told.leader_epoch < known.leader_epoch {
                    told.clone_from(known);
                }
            }
            let unheard_of = known.partitions.iter().skip(topic.partitions.len());
            topic.partitions.extend(unheard_of.cloned());
        }
        if self.0.len() >= TOPICS_REMEMBERED_MAX {
            self.0.clear();
        }
        self.0.insert(topic.name.clone(), topic.clone());
    }
}

pub(crate) fn host_and_port(host: &str, port: i32) -> String {
    let bare_v6 = host.contains(':') && !host.starts_with('[');
    if bare_v6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn broker(wire: &MetadataResponseBroker) -> Option<Broker> {
    Some(Broker {
        id: NodeId::from_wire(wire.node_id)?,
        address: host_and_port(&wire.host, wire.port),
        rack: wire.rack.as_ref().map(ToString::to_string),
    })
}

fn topic(from: &str, name: String, wire: &MetadataResponseTopic) -> Result<Topic> {
    let code = match ErrorCode(wire.error_code) {
        ErrorCode::NONE if wire.partitions.is_empty() => ErrorCode::LEADER_NOT_AVAILABLE,
        code => code,
    };
    check(from, format_args!("topic {name:?}"), code.0, None)?;
    let nodes = |ids: &[i32]| ids.iter().copied().filter_map(NodeId::from_wire).collect();
    let mut listed: Vec<_> = wire.partitions.iter().collect();
    listed.sort_by_key(|partition| partition.partition_index);
    let mut partitions = Vec::with_capacity(listed.len());
    for (index, wire) in (0..).map(PartitionIndex).zip(listed) {
        if wire.partition_index != index.to_wire() {
            return Err(left_out(from, format_args!("{name}:{index}")));
        }
        partitions.push(Partition {
            index,
            leader: NodeId::from_wire(wire.leader_id),
            leader_epoch: LeaderEpoch::from_wire(wire.leader_epoch),
            replicas: nodes(&wire.replica_nodes),
            isr: nodes(&wire.isr_nodes),
        });
    }
    Ok(Topic {
        name,
        id: TopicId::from_wire(wire.topic_id),
        internal: wire.is_internal,
        partitions,
    })
}
