//! Reading and writing the offsets that a group has committed.

use std::collections::BTreeMap;

use larch_protocol::message;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::{OffsetCommitRequest, OffsetFetchRequest};

use super::Coordinator;
use crate::client::missing_is_final;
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
    /// Every offset of the group. With `stable`, this waits for transactions that are committing
    /// some (KIP-447).
    pub async fn committed(&self, stable: bool) -> Result<Offsets> {
        self.ask(|connection| self.fetch_offsets(connection, stable)).await
    }

    /// Stores `offsets`. After an error some of them may be stored.
    pub async fn commit(&self, by: &Membership, offsets: &Offsets) -> Result<()> {
        let listed = Vec::from_iter(offsets);
        let topics = listed.chunk_by(|a, b| a.0.0 == b.0.0).map(|same| {
            let partitions = same.iter().map(|((_, index), offset)| {
                message!(OffsetCommitRequestPartition {
                    partition_index: index.to_wire(),
                    committed_offset: offset.to_wire(),
                })
            });
            let name = same[0].0.0.as_str().into();
            message!(OffsetCommitRequestTopic { name, partitions: partitions.collect() })
        });
        let request = message!(OffsetCommitRequest {
            group_id: self.group.as_str().into(),
            generation_id_or_member_epoch: by.generation,
            member_id: by.member_id.as_str().into(),
            topics: topics.collect(),
        });
        self.ask(|connection| self.store_offsets(connection, &request, offsets.len())).await
    }

    async fn fetch_offsets(&self, connection: Connection, stable: bool) -> Result<Offsets> {
        // Later versions only ask for several groups at once.
        let version = connection.version::<OffsetFetchRequest>()?.min(7);
        let request = message!(OffsetFetchRequest {
            group_id: self.group.as_str().into(),
            topics: None,
            require_stable: stable && version == 7,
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
        let (from, mut stored) = (connection.address(), 0);
        for topic in &reply.topics {
            for partition in &topic.partitions {
                let (name, index) = (&topic.name, partition.partition_index);
                let subject = format_args!("{name}:{index} in group {:?}", self.group);
                check(from, subject, partition.error_code, None)
                    .map_err(|error| missing_is_final(error, name))?;
                stored += 1;
            }
        }
        if stored < count { Err(left_out(from, "an offset")) } else { Ok(()) }
    }
}
