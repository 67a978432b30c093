//! Moves of replicas between this broker's directories.
//!
//! The metadata says which moves are pending. This module runs each, and begins those that a
//! draining directory needs.

mod drain;
mod mover;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use larch_controller::{BeginMove, CancelMove, Image, Move, MoveId, Rejection};
use larch_protocol::{DirId, ErrorCode, PartitionId};
use larch_storage::health::State;
use larch_storage::log::Progress;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::broker::Broker;
use crate::dirs::DirStatus;
use crate::pace::Pace;

/// More would only share the same disks and the same throttle, and each holds a buffer.
const AT_ONCE: usize = 4;

pub struct Moves {
    /// Shared with the filling of new replicas.
    pub pace: Pace,
    turns: Semaphore,
    progress: Mutex<HashMap<(PartitionId, MoveId), Progress>>,
    /// Why each partition's last move was given up.
    failures: Mutex<HashMap<PartitionId, String>>,
}

impl Moves {
    pub fn new(bytes_per_second: u64) -> Moves {
        Moves {
            pace: Pace::new(bytes_per_second),
            turns: Semaphore::new(AT_ONCE),
            progress: Mutex::default(),
            failures: Mutex::default(),
        }
    }

    /// `None` until the move has begun to copy.
    pub fn progress(&self, id: PartitionId, pending: Move) -> Option<Progress> {
        self.progress.lock().get(&(id, pending.id)).copied()
    }

    /// Why this process gave up the partition's last move, if it did.
    pub fn failure(&self, id: PartitionId) -> Option<String> {
        self.failures.lock().get(&id).cloned()
    }

    fn note_failure(&self, image: &Image, id: PartitionId, why: String) {
        let mut failures = self.failures.lock();
        failures.retain(|&known, _| image.partition(known).is_some());
        failures.insert(id, why);
    }
}

/// This broker's replica of a partition, as the metadata has it.
fn placed(broker: &Broker, image: &Image, id: PartitionId) -> Option<larch_controller::Replica> {
    image.partition(id)?.replica(broker.node()).copied()
}

/// Begins a move in place of any earlier one. A move to where the replica is ends the earlier one.
pub async fn begin(broker: &Broker, id: PartitionId, to: &DirStatus) -> Result<(), Rejection> {
    let refuse = |code, why: String| Err(Rejection::new(code, why));
    let (path, state) = (to.path.display(), to.state.name());
    let Some(replica) = placed(broker, &broker.image(), id) else {
        let why = format!("broker {} has no replica of the partition", broker.node());
        return refuse(ErrorCode::REPLICA_NOT_AVAILABLE, why);
    };
    replica.require_movable()?;
    let (Some(target), true) = (to.id, to.state == State::Online || to.id == replica.dir) else {
        return refuse(ErrorCode::KAFKA_STORAGE_ERROR, format!("{path} is {state}"));
    };
    if replica.moving.is_some_and(|pending| pending.target == target) {
        return Ok(());
    }
    if replica.dir.is_some_and(|source| source != target) {
        let source = broker.replicas.get(id).filter(|it| !it.dir.threads.is_stopped());
        let Some(bytes) = source.map(|source| source.log.size_bytes()) else {
            return refuse(ErrorCode::KAFKA_STORAGE_ERROR, "the replica is offline".into());
        };
        if to.run.as_ref().is_none_or(|run| run.threads.workers.room().spare_bytes() <= bytes) {
            let why = format!("{path} has no room for {bytes} bytes above its reserve");
            return refuse(ErrorCode::KAFKA_STORAGE_ERROR, why);
        }
    }
    broker.moves.failures.lock().remove(&id);
    let [move_id @ .., _, _, _, _, _, _, _, _] = DirId::random().0;
    let (sender, move_id) = (broker.sender, MoveId(u64::from_be_bytes(move_id)));
    broker.propose(BeginMove { sender, partition: id, id: move_id, target }).await
}

/// Ends a replica's move, if it has one that has not been committed.
pub async fn cancel(broker: &Broker, id: PartitionId) -> Result<(), Rejection> {
    match placed(broker, &broker.image(), id).and_then(|replica| replica.moving) {
        Some(Move { id: move_id, .. }) => {
            broker.propose(CancelMove { sender: broker.sender, partition: id, id: move_id }).await
        }
        None => Ok(()),
    }
}

/// Runs every move that the metadata holds for this broker.
pub async fn run(broker: Arc<Broker>) {
    tokio::join!(start_movers(&broker), drain::run(&broker));
}

async fn start_movers(broker: &Arc<Broker>) {
    let mut images = broker.controller.subscribe();
    // One mover for a partition at a time: a later move waits until the earlier has let go.
    let (mut movers, mut busy) = (JoinSet::new(), HashSet::new());
    loop {
        let image = images.borrow_and_update().clone();
        for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
            let pending = partition.replica(broker.node()).and_then(|replica| replica.moving);
            if let Some(pending) = pending.filter(|_| busy.insert(id)) {
                let broker = broker.clone();
                movers.spawn(async move {
                    mover::carry_out(&broker, id, pending).await;
                    id
                });
            }
        }
        tokio::select! {
            Ok(()) = images.changed() => {}
            Some(Ok(ended)) = movers.join_next() => {
                busy.remove(&ended);
            }
            else => return,
        }
    }
}
