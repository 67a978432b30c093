//! Moving partitions between brokers, through Kafka's own requests.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures_util::future::join_all;
use larch_protocol::wire::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use larch_protocol::wire::describe_log_dirs_request::DescribableLogDirTopic;
use larch_protocol::wire::{
    AlterPartitionReassignmentsRequest, DescribeLogDirsRequest, ListPartitionReassignmentsRequest,
};
use larch_protocol::{ErrorCode, NodeId, PartitionIndex, message};
use tokio::time::timeout;

use super::kafka_dirs::copies;
use super::{Admin, nodes};
use crate::error::{check, left_out};
use crate::{Result, Topic};

/// How long a broker has to give its sizes, before it counts as away.
const SIZES_WAIT_MAX: Duration = Duration::from_secs(2);

/// A change of a partition's brokers that has begun and not ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reassignment {
    /// The partition's topic.
    pub topic: String,
    /// Its number.
    pub partition: PartitionIndex,
    /// Its brokers meanwhile: the old and the new.
    pub replicas: Vec<NodeId>,
    /// Those that are being filled.
    pub adding: Vec<NodeId>,
    /// Those that lose their replica at the end.
    pub removing: Vec<NodeId>,
}

impl Reassignment {
    /// The brokers that the partition will have.
    pub fn target(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|id| !self.removing.contains(id)).collect()
    }
}

/// How far a [`Reassignment`] has come, summed over the replicas that it adds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What they hold.
    pub copied_bytes: u64,
    /// What they would hold if each were as large as the largest replica.
    pub total_bytes: u64,
    /// The brokers that are to have the partition and have not answered.
    pub away: Vec<NodeId>,
}

impl Admin {
    /// Begins to move a partition to these brokers, the preferred leader first, in place of any
    /// earlier move. Its old replicas stay until the new ones are in sync.
    pub async fn reassign(
        &self,
        topic: &str,
        partition: PartitionIndex,
        replicas: &[NodeId],
    ) -> Result<()> {
        let target = replicas.iter().map(|id| id.to_wire()).collect();
        self.alter_reassignment(topic, partition, Some(target)).await?;
        let shows = |topic: &Topic| {
            topic.partition(partition).is_ok_and(|it| it.replicas.starts_with(replicas))
        };
        self.settle_topic(topic, |topic| topic.is_some_and(shows)).await;
        Ok(())
    }

    /// Returns a partition to the brokers that it had. Says whether it was being moved.
    pub async fn cancel_reassignment(
        &self,
        topic: &str,
        partition: PartitionIndex,
    ) -> Result<bool> {
        match self.alter_reassignment(topic, partition, None).await {
            Err(error) if error.code() == Some(ErrorCode::NO_REASSIGNMENT_IN_PROGRESS) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Every pending reassignment, by topic and partition.
    pub async fn reassignments(&self) -> Result<Vec<Reassignment>> {
        let timeout_ms = self.timeout_ms();
        let request = message!(ListPartitionReassignmentsRequest { topics: None, timeout_ms });
        let listing = self.ask_controller(&request, |from, reply| {
            check(from, "the reassignments", reply.error_code, reply.error_message.as_deref())?;
            Ok(reply.topics)
        });
        let mut all = Vec::new();
        for topic in listing.await? {
            all.extend(topic.partitions.iter().filter_map(|it| {
                Some(Reassignment {
                    topic: topic.name.to_string(),
                    partition: PartitionIndex::from_wire(it.partition_index)?,
                    replicas: nodes(&it.replicas),
                    adding: nodes(&it.adding_replicas),
                    removing: nodes(&it.removing_replicas),
                })
            }));
        }
        all.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(all)
    }

    /// The progress of each reassignment, from the sizes that its brokers report.
    pub async fn progress(&self, pending: &[Reassignment]) -> Vec<Progress> {
        let mut wanted = BTreeMap::<&str, Vec<i32>>::new();
        for it in pending {
            wanted.entry(&it.topic).or_default().push(it.partition.to_wire());
        }
        let topic = |(name, partitions): (&str, _)| {
            message!(DescribableLogDirTopic { topic: name.into(), partitions })
        };
        let topics = Some(wanted.into_iter().map(topic).collect());
        let request = &message!(DescribeLogDirsRequest { topics });
        let brokers: BTreeSet<_> = pending.iter().flat_map(|it| it.replicas.clone()).collect();
        let ask = |id| async move {
            let asking = async { self.client.broker(id).await?.send(request).await };
            Some((id, timeout(SIZES_WAIT_MAX, asking).await.ok()?.ok()?))
        };
        let replies = join_all(brokers.into_iter().map(ask)).await;
        let mut sizes = HashMap::<_, HashMap<_, _>>::new();
        for (id, reply) in replies.iter().flatten() {
            sizes.insert(*id, reply.results.iter().flat_map(|dir| copies(dir, false)).collect());
        }
        let progress = |it: &Reassignment| {
            let size = |id| sizes.get(id)?.get(&(it.topic.as_str(), it.partition)).copied();
            let whole = it.replicas.iter().filter_map(size).max().unwrap_or(0);
            Progress {
                copied_bytes: it.adding.iter().filter_map(size).fold(0, u64::saturating_add),
                total_bytes: whole.saturating_mul(it.adding.len() as u64),
                away: it.target().into_iter().filter(|id| !sizes.contains_key(id)).collect(),
            }
        };
        pending.iter().map(progress).collect()
    }

    async fn alter_reassignment(
        &self,
        topic: &str,
        partition: PartitionIndex,
        replicas: Option<Vec<i32>>,
    ) -> Result<()> {
        // Kafka counts an unknown partition as retriable, so that is ruled out first.
        self.client.topic(topic).await?.partition(partition)?;
        let partition_index = partition.to_wire();
        let partitions = vec![message!(ReassignablePartition { partition_index, replicas })];
        let topics = vec![message!(ReassignableTopic { name: topic.into(), partitions })];
        let timeout_ms = self.timeout_ms();
        let request = message!(AlterPartitionReassignmentsRequest { topics, timeout_ms });
        let subject = format!("{topic}:{partition}");
        self.ask_controller(&request, |from, reply| {
            check(from, &subject, reply.error_code, reply.error_message.as_deref())?;
            let result = reply.responses.first().and_then(|topic| topic.partitions.first());
            let result = result.ok_or_else(|| left_out(from, &subject))?;
            check(from, &subject, result.error_code, result.error_message.as_deref())
        })
        .await
    }
}
