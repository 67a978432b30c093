//! Choosing a partition's leader, and seeing who could lead it.

use std::collections::BTreeMap;

use larch_protocol::admin::Command;
use larch_protocol::wire::describe_topic_partitions_request::{Cursor, TopicRequest};
use larch_protocol::wire::elect_leaders_request::TopicPartitions;
use larch_protocol::wire::{DescribeTopicPartitionsRequest, ElectLeadersRequest};
use larch_protocol::{ErrorCode, NodeId, PartitionIndex, message};

use super::own::{is_larch, require_larch, send};
use super::topics::verdict;
use super::{Admin, nodes, obeyed};
use crate::error::left_out;
use crate::{Connection, Error, Partition, Result};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

/// The replicas outside a partition's in-sync set that matter when it has no leader.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidates {
    /// They left the set while nothing was committed, so one leads when it returns.
    pub eligible: Vec<NodeId>,
    /// They were members and may have lost records. With no other, the best of them leads.
    pub last_members: Vec<NodeId>,
}

impl Admin {
    /// Makes an in-sync replica lead, and gives the partition as it then is. Larch takes any, and
    /// raises the leader epoch even if it leads already. Apache Kafka takes only the first replica.
    pub async fn elect(
        &self,
        topic: &str,
        partition: PartitionIndex,
        leader: NodeId,
    ) -> Result<Partition> {
        self.hold_election(topic, partition, Some(leader), false).await
    }

    /// Gives a partition without a leader one, whatever it holds: **records that it lacks are
    /// lost**. Only Larch takes a `leader`; without one the cluster chooses.
    pub async fn elect_unclean(
        &self,
        topic: &str,
        partition: PartitionIndex,
        leader: Option<NodeId>,
    ) -> Result<Partition> {
        self.hold_election(topic, partition, leader, true).await
    }

    /// The partitions of a topic that have [`Candidates`]. A broker before Kafka 3.8 shows none.
    pub async fn candidates(&self, topic: &str) -> Result<BTreeMap<PartitionIndex, Candidates>> {
        let topics = vec![message!(TopicRequest { name: topic.into() })];
        let mut request = message!(DescribeTopicPartitionsRequest { topics });
        let mut found = BTreeMap::new();
        loop {
            let paging = || async {
                let (from, reply) = self.client.ask_any(&request).await?;
                verdict(&from, topic, reply.topics.first().map(|it| (it.error_code, &None)))?;
                Ok(reply)
            };
            let page = match self.client.retry(paging).await {
                Err(Error::Unsupported { .. }) => return Ok(found),
                page => page?,
            };
            for it in page.topics.iter().flat_map(|topic| &topic.partitions) {
                let [eligible, last_members] = [&it.eligible_leader_replicas, &it.last_known_elr]
                    .map(|ids| nodes(ids.as_deref().unwrap_or_default()));
                let any = !(eligible.is_empty() && last_members.is_empty());
                let index = PartitionIndex::from_wire(it.partition_index).filter(|_| any);
                found.extend(index.map(|index| (index, Candidates { eligible, last_members })));
            }
            let reached = request.cursor.as_ref().map_or(0, |it| it.partition_index);
            match page.next_cursor.map(|it| it.partition_index).filter(|&next| next > reached) {
                Some(partition_index) => {
                    let topic_name = topic.into();
                    request.cursor = Some(message!(Cursor { topic_name, partition_index }));
                }
                None => return Ok(found),
            }
        }
    }

    async fn hold_election(
        &self,
        topic: &str,
        partition: PartitionIndex,
        leader: Option<NodeId>,
        unclean: bool,
    ) -> Result<Partition> {
        let before = self.client.topic(topic).await?.partition(partition)?.clone();
        // The broker that is to lead answers only once it serves the partition.
        let connection = self.order_taker(|id| Some(id) == leader).await?;
        let kafkas_choice = if unclean { None } else { before.replicas.first().copied() };
        let raised = if leader == kafkas_choice && (unclean || !is_larch(&connection)) {
            let kind = if unclean { UNCLEAN } else { PREFERRED };
            self.once(&connection, self.ask_election(&connection, topic, partition, kind)).await?
        } else {
            let command = Command::Elect { topic: topic.into(), partition, leader, unclean };
            let connection = require_larch(connection.clone())?;
            self.once(&connection, send(&connection, &command)).await?;
            true
        };
        let is_new = |it: &Partition| !raised || it.leader_epoch > before.leader_epoch;
        self.settle_topic(topic, |it| {
            it.is_some_and(|it| it.partition(partition).is_ok_and(is_new))
        })
        .await;
        Ok(self.client.topic(topic).await?.partition(partition)?.clone())
    }

    /// Says whether the leader has changed.
    async fn ask_election(
        &self,
        connection: &Connection,
        topic: &str,
        partition: PartitionIndex,
        election_type: i8,
    ) -> Result<bool> {
        let partitions = vec![partition.to_wire()];
        let topics = vec![message!(TopicPartitions { topic: topic.into(), partitions })];
        let (topic_partitions, timeout_ms) = (Some(topics), self.timeout_ms());
        let request = message!(ElectLeadersRequest { election_type, topic_partitions, timeout_ms });
        let reply = connection.send(&request).await?;
        let (from, subject) = (connection.address(), format!("{topic}:{partition}"));
        let mut results = reply.replica_election_results.iter().flat_map(|it| &it.partition_result);
        let Some(result) = results.next() else {
            obeyed(from, &subject, ErrorCode(reply.error_code), None)?;
            return Err(left_out(from, subject));
        };
        match ErrorCode(result.error_code) {
            ErrorCode::ELECTION_NOT_NEEDED => Ok(false),
            code => obeyed(from, &subject, code, result.error_message.as_deref()).map(|()| true),
        }
    }
}
