//! The damage that a partition's readers meet, and giving it up.

use std::ops::RangeInclusive;

use larch_protocol::admin::{Command, DamagedRange};
use larch_protocol::{ErrorCode, Offset, PartitionIndex};

use super::Admin;
use super::own::{require_larch, send};
use crate::{Connection, Error, Result};

impl Admin {
    /// The ranges that a partition's leader cannot serve, in order. Only Larch has this.
    pub async fn damage(
        &self,
        topic: &str,
        partition: PartitionIndex,
    ) -> Result<Vec<DamagedRange>> {
        let asking = || async {
            let connection = self.leader_of(topic, partition).await?;
            let is_it = |name: &str, index| name == topic && index == partition;
            let mut dirs = send(&connection, &Command::ListDirs).await?.dirs;
            dirs.retain(|dir| dir.replicas.iter().any(|it| is_it(&it.topic, it.partition)));
            let recovering = dirs.iter().any(|dir| dir.recovering);
            let mut ranges: Vec<_> = dirs.into_iter().flat_map(|dir| dir.damage).collect();
            ranges.retain(|it| is_it(&it.topic, it.partition));
            // A log that is not open yet shows none.
            if recovering && ranges.is_empty() {
                return Err(Error::NoLeader { topic: topic.into(), partition });
            }
            Ok(ranges)
        };
        self.client.retry(asking).await
    }

    /// Gives up the damaged records among `offsets` of which no replica has a good copy: **they
    /// are lost**, and readers pass over them. Records that can be read stay. The leader refuses
    /// offsets that hold no damage, or only a part of a damaged range.
    pub async fn discard(
        &self,
        topic: &str,
        partition: PartitionIndex,
        offsets: RangeInclusive<Offset>,
    ) -> Result<()> {
        let (first_offset, last_offset) = offsets.into_inner();
        let command =
            Command::Discard { topic: topic.into(), partition, first_offset, last_offset };
        // It is sent again only if it is known to have done nothing.
        let ordering = || async {
            match send(&self.leader_of(topic, partition).await?, &command).await {
                Err(Error::Refused { code: ErrorCode::NOT_LEADER_OR_FOLLOWER, .. }) => {
                    Err(Error::NoLeader { topic: topic.into(), partition })
                }
                outcome => Ok(outcome.map(drop)),
            }
        };
        self.client.retry(ordering).await?
    }

    async fn leader_of(&self, topic: &str, partition: PartitionIndex) -> Result<Connection> {
        require_larch(self.leader(topic, partition).await?)
    }
}
