//! Finding damage that no client reads, and repairing it from the other replicas.
//!
//! Every replica heals its own log, leader or not. Each directory has its own tasks, so that a
//! failed or hung disk stops no other's healing.

mod exchange;
mod repair;
mod scrub;

use std::collections::HashMap;
use std::ops::Range;

use larch_controller::Partition;
use larch_protocol::{Offset, PartitionId};
use larch_storage::log::Log;
use parking_lot::Mutex;

pub use exchange::give;
pub use repair::{discard, repair_damage};
pub use scrub::{scrub, scrub_now, scrub_status};

use crate::broker::Broker;

/// What will become of a damaged range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// The other replicas are being asked for it.
    Repairing,
    /// That has not helped yet: a replica that may have it is away, or it is not committed.
    Waiting,
    /// No replica has it.
    Lost,
}

/// One directory's healing.
#[derive(Debug, Default)]
pub struct Healing {
    /// What the last attempt could not repair.
    unrepaired: Mutex<HashMap<PartitionId, Unrepaired>>,
    /// Held during an attempt, so that they go one at a time.
    turn: tokio::sync::Mutex<()>,
    scrubbing: scrub::Scrubbing,
}

type Unrepaired = Vec<(Range<Offset>, Outlook)>;

/// The outlook of a damaged offset in this broker's replica.
pub fn outlook(broker: &Broker, id: PartitionId, offset: Offset) -> Outlook {
    let is_alone = |it: &Partition| it.replicas.len() == 1 && !it.has_former_copy();
    if broker.image().partition(id).is_some_and(is_alone) {
        return Outlook::Lost;
    }
    let found = broker.replicas.get(id).and_then(|replica| {
        let unrepaired = replica.dir.healing.unrepaired.lock();
        unrepaired.get(&id)?.iter().find(|(offsets, _)| offsets.contains(&offset)).map(|it| it.1)
    });
    found.unwrap_or(Outlook::Repairing)
}

/// Whether a log has damage before `end` that may yet be repaired.
pub fn may_regain(broker: &Broker, log: &Log, end: Offset) -> bool {
    let (id, start) = (log.name().id, log.positions().start);
    let mut firsts = log.damage().into_iter().map(|it| it.offsets.start.max(start));
    firsts.any(|first| first < end && outlook(broker, id, first) != Outlook::Lost)
}

/// Whether an attempt is under way. Its bytes are counted by the time that it ends.
pub fn is_repairing(run: &crate::dirs::DirRun) -> bool {
    run.healing.turn.try_lock().is_err()
}
