//! What a broker reports about its own replicas.
//!
//! Invariant: once a replica has a directory, only the commit of its pending move, a rebuild, or
//! the loss of that copy changes it.

use larch_protocol::{DirId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::brokers::known_dir;
use super::election::Epoch;
use super::{Each, Sender};
use crate::error::{rejection, require};
use crate::{Broker, Image, Move, MoveId, Rejection, Replica};

/// Records replicas as created. Repeating it changes nothing; naming another directory than the
/// recorded one gets `INVALID_UPDATE_VERSION`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordReplicaDirs {
    /// Their broker.
    pub sender: Sender,
    /// Each replica, and the directory that it was created in.
    pub replicas: Vec<(PartitionId, DirId)>,
}

impl RecordReplicaDirs {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Each, Rejection> {
        self.sender.broker(image)?;
        let record = |&(partition, dir)| {
            image.edit_replica(self.sender, partition, |broker, replica| {
                known_dir(broker, dir)?;
                require!(!replica.wiped, INVALID_UPDATE_VERSION, "the replica is wiped");
                let recorded = *replica.dir.insert(replica.home().unwrap_or(dir));
                require!(
                    recorded == dir,
                    INVALID_UPDATE_VERSION,
                    "the replica is recorded in directory {recorded}"
                );
                Ok(())
            })
        };
        Ok(self.replicas.iter().map(record).collect())
    }
}

/// Begins a move between directories, in place of any earlier one. A move to the directory that
/// holds the replica only ends the earlier one, as in Kafka.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BeginMove {
    /// The replica's broker.
    pub sender: Sender,
    /// The replica's partition.
    pub partition: PartitionId,
    /// The move's id.
    pub id: MoveId,
    /// Where it is to go.
    pub target: DirId,
}

impl BeginMove {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let &BeginMove { sender, partition, id, target } = self;
        image.edit_replica(sender, partition, |broker, replica| {
            require_in_service(broker, target)?;
            require!(
                replica.dir.is_some(),
                REPLICA_NOT_AVAILABLE,
                "the replica is not created yet"
            );
            replica.require_movable()?;
            replica.moving = (replica.dir != Some(target)).then_some(Move { id, target });
            Ok(())
        })
    }
}

impl Replica {
    /// Refuses to move a new copy while its rebuild may yet be called off.
    pub fn require_movable(&self) -> Result<(), Rejection> {
        require!(self.rebuild.is_none(), REPLICA_NOT_AVAILABLE, "the replica is being rebuilt");
        Ok(())
    }
}

/// Makes sure that a move is not pending. One that was committed gets `INVALID_UPDATE_VERSION`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CancelMove {
    /// The replica's broker.
    pub sender: Sender,
    /// The replica's partition.
    pub partition: PartitionId,
    /// The move's id.
    pub id: MoveId,
}

impl CancelMove {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        image.edit_replica(self.sender, self.partition, |_, replica| {
            let committed = replica.moved_by == Some(self.id);
            require!(!committed, INVALID_UPDATE_VERSION, "the move has been committed");
            replica.moving.take_if(|pending| pending.id == self.id);
            Ok(())
        })
    }
}

/// Makes a pending move's target the replica's directory. Repeating it changes nothing; a move
/// that was cancelled or replaced gets `INVALID_UPDATE_VERSION`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommitMove {
    /// The replica's broker.
    pub sender: Sender,
    /// The replica's partition.
    pub partition: PartitionId,
    /// The move's id.
    pub id: MoveId,
}

impl CommitMove {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        image.edit_replica(self.sender, self.partition, |broker, replica| {
            if let Some(pending) = replica.moving.take_if(|pending| pending.id == self.id) {
                require_in_service(broker, pending.target)?;
                (replica.dir, replica.moved_by) = (Some(pending.target), Some(self.id));
            }
            let committed = replica.moved_by == Some(self.id);
            require!(committed, INVALID_UPDATE_VERSION, "the move was cancelled or replaced");
            Ok(())
        })?;
        image.drop_unused_dirs();
        Ok(())
    }
}

pub(super) fn require_in_service(broker: &Broker, id: DirId) -> Result<(), Rejection> {
    let dir = known_dir(broker, id)?;
    require!(!dir.is_offline(), KAFKA_STORAGE_ERROR, "{} is offline", dir.path);
    Ok(())
}

/// Says that a broker has removed deleted topics from all of its directories. A topic's tombstone
/// goes when the last of its brokers has said so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfirmDeleted {
    /// The broker.
    pub sender: Sender,
    /// The topics. Those without a tombstone are passed over.
    pub topics: Vec<TopicId>,
}

impl ConfirmDeleted {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        self.sender.broker(image)?;
        self.topics.iter().for_each(|&id| image.stop_awaiting(id, self.sender.node));
        Ok(())
    }
}

impl Image {
    /// Edits the sender's replica of a partition. A rejected edit changes nothing.
    fn edit_replica(
        &mut self,
        sender: Sender,
        id: PartitionId,
        edit: impl FnOnce(&Broker, &mut Replica) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        self.edit_partition(id, |image, partition| {
            let node = sender.node;
            let missing = || {
                rejection!(REPLICA_NOT_AVAILABLE, "broker {node} has no replica of the partition")
            };
            edit(sender.broker(image)?, partition.replica_mut(node).ok_or_else(missing)?)?;
            Ok(Epoch::Keep)
        })
    }
}
