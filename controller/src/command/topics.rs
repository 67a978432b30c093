//! Creating, growing and deleting topics. What is logged has its placement and configs resolved.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use larch_protocol::{NodeId, TopicId, topic_name};
use serde::{Deserialize, Serialize};

use super::election::Epoch;
use super::placement::{self, PARTITIONS_PER_CLUSTER_MAX, Placement};
use super::{Each, Plan, Proposal, configs};
use crate::error::{rejection, require};
use crate::topic_config::{Durability, TopicDefaults};
use crate::{DeletedTopic, Image, Partition, Rejection, Topic};

/// Creates topics, and gives each as it was created.
#[derive(Clone, Debug)]
pub struct CreateTopics {
    /// The topics.
    pub topics: Vec<NewTopic>,
    /// Gives the durability and `min.insync.replicas` of a topic that does not set them.
    pub defaults: TopicDefaults,
}

/// A topic to create.
#[derive(Clone, Debug)]
pub struct NewTopic {
    /// A new, random id.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// Its partitions and replicas.
    pub placement: Placement,
    /// The configs that it overrides, as the request has them. A null value is refused.
    pub configs: Vec<(String, Option<String>)>,
}

/// A [`CreateTopics`] or [`CreatePartitions`] that refuses each topic that would take the cluster
/// over a number of partitions.
#[derive(Clone, Debug)]
pub struct AtMost<P> {
    /// What to do.
    pub proposal: P,
    /// Over [`PARTITIONS_PER_CLUSTER_MAX`], it counts as that.
    pub partitions: usize,
}

macro_rules! adds_partitions {
    ($($name:ident),*) => {$(
        impl Proposal for $name {
            type Output = Each<Arc<Topic>>;
            const READS_IMAGE: bool = true;

            fn plan(self, image: &Image) -> Plan<Self::Output> {
                self.plan_within(image, PARTITIONS_PER_CLUSTER_MAX)
            }
        }

        impl Proposal for AtMost<$name> {
            type Output = Each<Arc<Topic>>;
            const READS_IMAGE: bool = true;

            fn plan(self, image: &Image) -> Plan<Self::Output> {
                self.proposal.plan_within(image, self.partitions.min(PARTITIONS_PER_CLUSTER_MAX))
            }
        }
    )*};
}

adds_partitions!(CreateTopics, CreatePartitions);

impl CreateTopics {
    fn plan_within(self, image: &Image, most: usize) -> Plan<Each<Arc<Topic>>> {
        let create = |image: &mut Image, NewTopic { id, name, placement, configs }| {
            topic_name::check(&name).map_err(|bad| rejection!(INVALID_TOPIC_EXCEPTION, "{bad}"))?;
            require_free(image, id, &name)?;
            let configs = configs::checked(configs)?;
            let partitions = placement.resolve(image, most)?;
            let durability = self.defaults.durability_for(&configs);
            let min_insync_replicas = self.defaults.min_insync_for(&configs, partitions[0].len());
            TopicChange::Create { id, name, configs, durability, min_insync_replicas, partitions }
                .tried_on(image)
        };
        Plan::each(image, self.topics, |topic| topic.name.clone(), create)
    }
}

fn require_free(image: &Image, id: TopicId, name: &str) -> Result<(), Rejection> {
    if let Some(other) = image.topic_colliding_with(name) {
        require!(other.name != name, TOPIC_ALREADY_EXISTS, "topic {name} already exists");
        // The caller may have no right to learn the other's name.
        return Err(rejection!(
            INVALID_TOPIC_EXCEPTION,
            "{name} collides with another topic: '.' and '_' count as the same"
        ));
    }
    let taken = image.topic(id).is_some() || image.is_deleted(id);
    require!(!taken, INVALID_REQUEST, "the topic id {id} is taken");
    Ok(())
}

/// Adds partitions to topics, and gives each topic as it then is.
#[derive(Clone, Debug)]
pub struct CreatePartitions {
    /// The topics.
    pub topics: Vec<NewPartitions>,
}

/// More partitions for one topic.
#[derive(Clone, Debug)]
pub struct NewPartitions {
    /// The topic's name.
    pub name: String,
    /// How many it is to have in all.
    pub count: i32,
    /// The brokers of each new partition. `None` spreads them.
    pub assignments: Option<Vec<Vec<i32>>>,
}

impl CreatePartitions {
    fn plan_within(self, image: &Image, most: usize) -> Plan<Each<Arc<Topic>>> {
        let grow = |image: &mut Image, NewPartitions { name, count, assignments }| {
            let topic = TopicRef::Name(name).find(image)?;
            let (from, to) = (topic.partitions.len(), usize::try_from(count).unwrap_or(0));
            placement::require_room(image, from, to, most)?;
            let (added, replicas) = (to - from, topic.replication_factor());
            let partitions = match assignments {
                None => placement::spread(image, added, replicas)?,
                Some(given) => {
                    require!(
                        given.len() == added,
                        INVALID_REPLICA_ASSIGNMENT,
                        "{added} partitions are to be added, but {} are assigned",
                        given.len()
                    );
                    let check = |brokers: &Vec<_>| placement::checked(image, brokers, replicas);
                    given.iter().map(check).collect::<Result<_, _>>()?
                }
            };
            TopicChange::Grow { id: topic.id, from: from as u32, partitions }.tried_on(image)
        };
        Plan::each(image, self.topics, |topic| topic.name.clone(), grow)
    }
}

/// Deletes topics, and gives each as it last was.
#[derive(Clone, Debug)]
pub struct DeleteTopics {
    /// The topics.
    pub topics: Vec<TopicRef>,
}

impl Proposal for DeleteTopics {
    type Output = Each<Arc<Topic>>;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Self::Output> {
        let name = |it: &TopicRef| it.find(image).map_or(it.to_string(), |it| it.name.clone());
        Plan::each(image, self.topics, name, |image, topic| {
            TopicChange::Delete { id: topic.find(image)?.id }.tried_on(image)
        })
    }
}

/// A topic, by name or by id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

impl TopicRef {
    /// The topic, or Kafka's error for a name or an id that is unknown.
    pub fn find<'a>(&self, image: &'a Image) -> Result<&'a Arc<Topic>, Rejection> {
        match self {
            TopicRef::Name(name) => image.topic_named(name).ok_or_else(|| {
                rejection!(UNKNOWN_TOPIC_OR_PARTITION, "topic {self} does not exist")
            }),
            TopicRef::Id(id) => {
                image.topic(*id).ok_or_else(|| rejection!(UNKNOWN_TOPIC_ID, "no topic has id {id}"))
            }
        }
    }
}

impl fmt::Display for TopicRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            TopicRef::Name(name) => write!(f, "{name:.*}", topic_name::LENGTH_MAX),
            TopicRef::Id(id) => id.fmt(f),
        }
    }
}

/// A planned change to one topic, as the log holds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum TopicChange {
    Create {
        id: TopicId,
        name: String,
        configs: BTreeMap<String, String>,
        durability: Durability,
        min_insync_replicas: u32,
        partitions: Vec<Vec<NodeId>>,
    },
    Grow {
        id: TopicId,
        from: u32,
        partitions: Vec<Vec<NodeId>>,
    },
    Configure {
        id: TopicId,
        configs: BTreeMap<String, String>,
        min_insync_replicas: u32,
    },
    Delete {
        id: TopicId,
    },
}

impl TopicChange {
    pub(super) fn tried_on(self, image: &mut Image) -> Result<(Self, Arc<Topic>), Rejection> {
        self.apply(image).map(|topic| (self, topic))
    }

    /// Gives the topic. It is rejected only if the image is no longer the one it was planned on.
    pub(super) fn apply(&self, image: &mut Image) -> Result<Arc<Topic>, Rejection> {
        let find = |image: &Image, id| TopicRef::Id(id).find(image).cloned();
        let build = |partitions: Vec<Vec<_>>| partitions.into_iter().map(|it| Partition::on(&it));
        match self.clone() {
            Self::Create { id, name, configs, durability, min_insync_replicas, partitions } => {
                require_free(image, id, &name)?;
                let partitions = build(partitions).collect();
                let topic =
                    Topic { id, name, configs, durability, min_insync_replicas, partitions };
                image.put_topic(topic);
                image.settle_new(id, 0);
                find(image, id)
            }
            Self::Grow { id, from, partitions } => {
                let mut topic = Arc::unwrap_or_clone(find(image, id)?);
                let unchanged = topic.partitions.len() == from as usize;
                require!(unchanged, INVALID_PARTITIONS, "the topic has grown meanwhile");
                topic.partitions.extend(build(partitions));
                image.put_topic(topic);
                image.settle_new(id, from as usize);
                find(image, id)
            }
            Self::Configure { id, configs, min_insync_replicas } => {
                let old = find(image, id)?;
                let new = Arc::new(Topic { configs, min_insync_replicas, ..Topic::clone(&old) });
                image.put_topic(new.clone());
                for (id, partition) in old.partitions_with_ids() {
                    if new.min_in_sync(partition) != old.min_in_sync(partition) {
                        let mut partition = partition.clone();
                        // Without a leader, the eligible are all that says who has the records.
                        if partition.leader.is_some() {
                            partition.forget_the_eligible();
                        }
                        image.settle(id, partition, Epoch::Raise);
                    }
                }
                find(image, id)
            }
            Self::Delete { id } => {
                let topic = find(image, id)?;
                image.remove_topic(&topic);
                let awaiting = topic.replicas().map(|replica| replica.node).collect();
                image
                    .deleted
                    .insert_mut(id, DeletedTopic { id, name: topic.name.clone(), awaiting });
                Ok(topic)
            }
        }
    }
}
