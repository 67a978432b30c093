//! Reading and writing the offsets that a group has committed.

use std::collections::BTreeMap;

use larch_protocol::message;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::offset_fetch_request::OffsetFetchRequestTopic;
use larch_protocol::wire::{OffsetCommitRequest, OffsetFetchRequest};

use super::Assignment;
use crate::client::missing_is_final;
use crate::coordinator::Coordinator;
use crate::error::{check, left_out};
use crate::{Connection, Offset, PartitionIndex, Result};

/// For partitions, by topic and number, the offset of the next record to read.
pub type Offsets = BTreeMap<(String, PartitionIndex), Offset>;

/// A member in one generation of its group.
#[derive(Clone, Debug)]
pub(crate) struct Membership {
    pub member_id: String,
    pub generation: i32,
}

impl Membership {
    /// Who commits for a group that has no members.
    pub const NONE: Membership = Membership { member_id: String::new(), generation: -1 };
}

impl Coordinator {
    /// Every offset of the group, whatever open transactions may make of them.
    pub async fn committed(&self) -> Result<Offsets> {
        self.ask(|connection| self.fetch_offsets(connection, None)).await
    }

    /// The group's offsets in these partitions, once no open transaction has one (KIP-447).
    /// Asking for all would wait for other members too, and miss a partition's first offset.
    pub async fn stable(&self, partitions: &Assignment) -> Result<Offsets> {
        self.ask(|connection| self.fetch_offsets(connection, Some(partitions))).await
    }

    /// Stores `offsets`. After an error some of them may be stored.
    pub async fn commit(&self, by: &Membership, offsets: &Offsets) -> Result<()> {
        let topics = by_topic(offsets, |partition_index, committed_offset| {
            message!(OffsetCommitRequestPartition { partition_index, committed_offset })
        });
        let topics = topics.map(|(name, partitions)| {
            message!(OffsetCommitRequestTopic { name: name.into(), partitions })
        });
        let request = message!(OffsetCommitRequest {
            group_id: self.key.as_str().into(),
            generation_id_or_member_epoch: by.generation,
            member_id: by.member_id.as_str().into(),
            topics: topics.collect(),
        });
        self.ask(|connection| self.store_offsets(connection, &request, offsets.len())).await
    }

    async fn fetch_offsets(
        &self,
        connection: Connection,
        stable: Option<&Assignment>,
    ) -> Result<Offsets> {
        let named = |(name, indexes): (&String, &Vec<PartitionIndex>)| {
            let partition_indexes = indexes.iter().map(|index| index.to_wire()).collect();
            message!(OffsetFetchRequestTopic { name: name.as_str().into(), partition_indexes })
        };
        // Later versions only ask for several groups at once.
        let version = connection.version::<OffsetFetchRequest>()?.min(7);
        let request = message!(OffsetFetchRequest {
            group_id: self.key.as_str().into(),
            topics: stable.map(|partitions| partitions.iter().map(named).collect()),
            require_stable: stable.is_some() && version == 7,
        });
        let reply = connection.send_at(&request, version).await?;
        self.check(&connection, reply.error_code)?;
        let mut offsets = Offsets::new();
        for topic in &reply.topics {
            for partition in &topic.partitions {
                self.check(&connection, partition.error_code)?;
                let key = PartitionIndex::from_wire(partition.partition_index)
                    .map(|index| (topic.name.to_string(), index));
                offsets.extend(key.zip(Offset::from_wire(partition.committed_offset)));
            }
        }
        Ok(offsets)
    }

    async fn store_offsets(
        &self,
        connection: Connection,
        request: &OffsetCommitRequest,
        count: usize,
    ) -> Result<()> {
        // Later versions name topics by id.
        let reply = connection.send_up_to(request, 9).await?;
        let codes = reply.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| (&*topic.name, it.partition_index, it.error_code))
        });
        self.check_stored(&connection, count, codes)
    }

    /// Judges the reply to a commit of `count` offsets, by its topics, partitions and codes.
    pub fn check_stored<'a>(
        &self,
        from: &Connection,
        count: usize,
        codes: impl Iterator<Item = (&'a str, i32, i16)>,
    ) -> Result<()> {
        let (from, mut stored) = (from.address(), 0);
        for (name, index, code) in codes {
            let subject = format_args!("{name}:{index} in {}", self.subject());
            check(from, subject, code, None).map_err(|error| missing_is_final(error, name))?;
            stored += 1;
        }
        if stored < count { Err(left_out(from, "an offset")) } else { Ok(()) }
    }
}

/// Each topic of `offsets`, with an `entry` for each of its partitions and their offsets.
pub(crate) fn by_topic<T>(
    offsets: &Offsets,
    entry: impl Fn(i32, i64) -> T,
) -> impl Iterator<Item = (&str, Vec<T>)> {
    let mut topics = BTreeMap::<&str, Vec<T>>::new();
    for ((topic, index), offset) in offsets {
        topics.entry(topic).or_default().push(entry(index.to_wire(), offset.to_wire()));
    }
    topics.into_iter()
}
