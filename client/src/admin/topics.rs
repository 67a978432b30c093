//! Creating, listing, widening and deleting topics.

use larch_protocol::wire::create_partitions_request::CreatePartitionsTopic;
use larch_protocol::wire::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use larch_protocol::wire::delete_topics_request::DeleteTopicState;
use larch_protocol::wire::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use larch_protocol::{NodeId, message};

use super::Admin;
use crate::client::{metadata_request, missing_is_final};
use crate::error::{check, left_out};
use crate::metadata::{Metadata, check_name};
use crate::{Error, Result, Topic};

/// The first version of DeleteTopics that lists topics as structures.
const DELETE_BY_STRUCTURE: i16 = 6;

/// A topic to create. What is left unset takes the cluster's default.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic {
    name: String,
    partitions: Option<u32>,
    replication_factor: Option<u16>,
    assignment: Vec<Vec<NodeId>>,
    configs: Vec<(String, String)>,
}

impl NewTopic {
    /// A topic with this name.
    pub fn new(name: impl Into<String>) -> Self {
        let (partitions, replication_factor, assignment, configs) = Default::default();
        NewTopic { name: name.into(), partitions, replication_factor, assignment, configs }
    }

    /// How many partitions it has.
    pub fn partitions(self, count: u32) -> Self {
        Self { partitions: Some(count), ..self }
    }

    /// How many brokers hold each partition.
    pub fn replication_factor(self, count: u16) -> Self {
        Self { replication_factor: Some(count), ..self }
    }

    /// Adds a partition on these brokers, the preferred leader first. This takes the place of
    /// both counts.
    pub fn assign(mut self, replicas: impl IntoIterator<Item = NodeId>) -> Self {
        self.assignment.push(replicas.into_iter().collect());
        self
    }

    /// Sets one of Kafka's topic configs.
    pub fn config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.configs.push((name.into(), value.into()));
        self
    }

    fn to_wire(&self) -> Result<CreatableTopic> {
        let place = |(partition_index, replicas): (i32, &Vec<NodeId>)| {
            let broker_ids = replicas.iter().map(|id| id.to_wire()).collect();
            message!(CreatableReplicaAssignment { partition_index, broker_ids })
        };
        let set = |(name, value): &(String, String)| {
            let (name, value) = (name.as_str().into(), Some(value.as_str().into()));
            message!(CreatableTopicConfig { name, value })
        };
        Ok(message!(CreatableTopic {
            name: self.name.as_str().into(),
            num_partitions: self.partitions.map_or(Ok(-1), count)?,
            replication_factor: self.replication_factor.map_or(Ok(-1), |n| count(n.into()))?,
            assignments: (0..).zip(&self.assignment).map(place).collect(),
            configs: self.configs.iter().map(set).collect(),
        }))
    }
}

impl Admin {
    /// Every topic, by name.
    pub async fn topics(&self) -> Result<Vec<Topic>> {
        let listing = || async {
            let listed = self.client.metadata(None, false).await?.topics;
            listed.into_iter().map(|(_, topic)| topic).collect::<Result<Vec<_>>>()
        };
        let mut topics = self.client.retry(listing).await?;
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    /// Creates a topic.
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        let name = &topic.name;
        check_name(name)?;
        let topics = vec![topic.to_wire()?];
        let request = message!(CreateTopicsRequest { topics, timeout_ms: self.timeout_ms() });
        self.ask_controller(&request, |from, reply| {
            verdict(from, name, reply.topics.first().map(|t| (t.error_code, &t.error_message)))
        })
        .await?;
        self.settle_topic(name, |topic| topic.is_some_and(is_led)).await;
        Ok(())
    }

    /// Raises a topic's number of partitions to `total`. Keys then map to other partitions.
    pub async fn add_partitions(&self, name: &str, total: u32) -> Result<()> {
        check_name(name)?;
        let topic = message!(CreatePartitionsTopic {
            name: name.into(),
            count: count(total)?,
            assignments: None,
        });
        let request = message!(CreatePartitionsRequest {
            topics: vec![topic],
            timeout_ms: self.timeout_ms()
        });
        self.ask_controller(&request, |from, reply| {
            verdict(from, name, reply.results.first().map(|t| (t.error_code, &t.error_message)))
        })
        .await?;
        let grown = |topic: &Topic| topic.partitions.len() >= total as usize;
        self.settle_topic(name, |topic| topic.is_some_and(grown)).await;
        Ok(())
    }

    /// Deletes a topic and all its records.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let deleting = || async {
            let connection = self.controller().await?;
            let mut request = message!(DeleteTopicsRequest { timeout_ms: self.timeout_ms() });
            if connection.version::<DeleteTopicsRequest>()? >= DELETE_BY_STRUCTURE {
                request.topics.push(message!(DeleteTopicState { name: Some(name.into()) }));
            } else {
                request.topic_names.push(name.into());
            }
            let results = connection.send(&request).await?.responses;
            let result = results.first().map(|t| (t.error_code, &t.error_message));
            verdict(connection.address(), name, result)
        };
        self.client.retry(deleting).await?;
        self.settle_topic(name, |topic| topic.is_none()).await;
        Ok(())
    }

    pub(super) async fn settle_topic(&self, name: &str, shows: impl Fn(Option<&Topic>) -> bool) {
        let (request, shows) = (&metadata_request(Some(&[name.to_owned()]), false), &shows);
        self.settle(|broker| async move {
            let metadata = Metadata::from_wire(broker.address(), broker.send(request).await?);
            Ok(shows(metadata.topic(name).ok().as_ref()))
        })
        .await;
    }
}

fn is_led(topic: &Topic) -> bool {
    topic.partitions.iter().all(|partition| partition.leader.is_some())
}

/// Judges the code and message that a reply gives for the one topic in its request.
pub(super) fn verdict(
    from: &str,
    name: &str,
    result: Option<(i16, &Option<larch_protocol::wire::StrBytes>)>,
) -> Result<()> {
    let subject = format!("topic {name:?}");
    let (code, message) = result.ok_or_else(|| left_out(from, &subject))?;
    check(from, subject, code, message.as_deref()).map_err(|error| missing_is_final(error, name))
}

fn count<T: TryFrom<u32>>(value: u32) -> Result<T> {
    T::try_from(value).map_err(|_| Error::Invalid(format!("{value} is too many; give fewer")))
}
