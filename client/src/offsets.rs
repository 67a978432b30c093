//! Asks leaders where their logs start and end, and where a time falls in them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use larch_protocol::wire::ListOffsetsRequest;
use larch_protocol::wire::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use larch_protocol::{LeaderEpoch, NodeId, Offset, PartitionIndex, message};
use tokio::time::{Instant, sleep, timeout};

use crate::error::{check, left_out};
use crate::retry::look_up_pause;
use crate::{Client, Error, Partition, Result, Topic};

/// A leader that is silent this long may have hung and been replaced.
const STALL: Duration = Duration::from_millis(500);

/// Which records of transactions a reader sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// All of them, aborted and undecided ones too.
    ReadUncommitted = 0,
    /// Committed ones only. The log seems to end where the first open transaction starts.
    #[default]
    ReadCommitted = 1,
}

/// An offset to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OffsetQuery {
    /// The first offset that is kept.
    Start,
    /// The offset after the last readable record.
    End(Isolation),
    /// The first record at or after this many milliseconds since 1970, if there is one.
    Time(u64),
}

/// An answer for each partition that was asked about.
pub(crate) type Answers = BTreeMap<PartitionIndex, Result<Option<Offset>>>;

impl Client {
    /// The offsets of `partitions`, in their order, following leaders until the timeout.
    pub async fn offsets(
        &self,
        topic: &str,
        partitions: &[PartitionIndex],
        query: OffsetQuery,
    ) -> Result<Vec<Option<Offset>>> {
        let patience = self.config().timeout / 3;
        self.retry(|| async {
            let topic = self.topic_once(topic).await?;
            let answers = tokio::select! {
                answers = self.offsets_once(&topic, partitions, query, patience) => answers,
                silence = self.leader_replaced(&topic, partitions) => return Err(silence),
            };
            partitions.iter().map(|index| answers[index].clone()).collect()
        })
        .await
    }

    /// Ends once one of `partitions` has another leader than in `old`, with the old one's silence.
    async fn leader_replaced(&self, old: &Topic, partitions: &[PartitionIndex]) -> Error {
        let began = Instant::now();
        sleep(STALL).await;
        loop {
            if let Ok(new) = self.topic_once(&old.name).await {
                let mut leaders =
                    partitions.iter().map(|&it| (old.leader(it).ok(), new.leader(it).ok()));
                if let Some((replaced, _)) = leaders.find(|(old, new)| old != new) {
                    return self.silence(replaced);
                }
            }
            sleep(look_up_pause(began.elapsed())).await;
        }
    }

    /// Asks each leader once, and waits `patience` for it.
    pub(crate) async fn offsets_once(
        &self,
        topic: &Topic,
        partitions: &[PartitionIndex],
        query: OffsetQuery,
        patience: Duration,
    ) -> Answers {
        let mut answers = Answers::new();
        let mut by_leader = BTreeMap::<NodeId, Vec<&Partition>>::new();
        for &index in BTreeSet::from_iter(partitions) {
            match topic.leader(index) {
                Ok(leader) => {
                    by_leader.entry(leader).or_default().push(&topic.partitions[index.0 as usize]);
                }
                Err(error) => drop(answers.insert(index, Err(error))),
            }
        }
        let asking = by_leader
            .iter()
            .map(|(&id, led)| self.ask_leader(id, &topic.name, led, query, patience));
        answers.extend(join_all(asking).await.into_iter().flatten());
        answers
    }

    async fn ask_leader(
        &self,
        leader: NodeId,
        topic: &str,
        led: &[&Partition],
        query: OffsetQuery,
        patience: Duration,
    ) -> Answers {
        let (timestamp, isolation) = match query {
            OffsetQuery::Start => (-2, Isolation::ReadUncommitted),
            OffsetQuery::End(isolation) => (-1, isolation),
            OffsetQuery::Time(ms) => {
                (ms.try_into().unwrap_or(i64::MAX), Isolation::ReadUncommitted)
            }
        };
        let ask = |partition: &&Partition| {
            message!(ListOffsetsPartition {
                partition_index: partition.index.to_wire(),
                current_leader_epoch: LeaderEpoch::option_to_wire(partition.leader_epoch),
                timestamp,
            })
        };
        let partitions = led.iter().map(ask).collect();
        let request = message!(ListOffsetsRequest {
            replica_id: -1,
            isolation_level: isolation as i8,
            topics: vec![message!(ListOffsetsTopic { name: topic.into(), partitions })],
        });
        let asking = async {
            let connection = self.broker(leader).await?;
            let listed = connection.send(&request).await?.topics.into_iter();
            let listed = listed.flat_map(|topic| topic.partitions).map(|p| (p.partition_index, p));
            Ok((connection, listed.collect::<BTreeMap<_, _>>()))
        };
        let reply =
            timeout(patience, asking).await.unwrap_or_else(|_| Err(self.silence(Some(leader))));
        let answer = |index: PartitionIndex| {
            let (connection, listed) = reply.as_ref().map_err(Clone::clone)?;
            let (from, subject) = (connection.address(), format!("{topic}:{index}"));
            let found = listed.get(&index.to_wire()).ok_or_else(|| left_out(from, &subject))?;
            check(from, &subject, found.error_code, None)?;
            match (Offset::from_wire(found.offset), query) {
                (None, OffsetQuery::Start | OffsetQuery::End(_)) => Err(left_out(from, &subject)),
                (offset, _) => Ok(offset),
            }
        };
        led.iter().map(|partition| (partition.index, answer(partition.index))).collect()
    }
}
