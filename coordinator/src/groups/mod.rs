//! The groups of one partition of the offsets topic.
//!
//! Invariant: the [`Store`] changes only by [`Store::apply`], and each record that is applied is
//! also given out to be written. So replaying the log gives the same store. All else here (timers,
//! requests that wait, caches) can be lost with no harm but a retry.

mod catalog;
mod classic;
mod consumer;
mod describe;
mod expiry;
mod leave;
mod offsets;
mod payload;
mod pending;
mod record;
mod refusal;
mod settings;
mod store;
mod turn;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use larch_protocol::wire::{JoinGroupResponse, SyncGroupResponse};
use larch_protocol::{ProducerId, TxnSerial};

pub use catalog::Catalog;
pub use describe::Summary;
pub use pending::Within;
pub use record::Record;
pub use refusal::Refusable;
pub use settings::*;
pub use store::Store;

use crate::timers::Timers;
use crate::{ID_BYTES_MAX, Now, Waiter};
use record::Id;
use turn::{Live, Timer};

/// The state machine.
pub struct Groups {
    settings: Settings,
    store: Store,
    /// Only for groups that have any.
    live: BTreeMap<Id, Live>,
    timers: Timers<(Id, Timer)>,
    next_sweep: Instant,
    /// Ids that have been given out, and not yet joined with.
    pending_members: usize,
    /// The last marker of each producer, since the shard was loaded.
    markers: BTreeMap<ProducerId, TxnSerial>,
    catalog: Arc<Catalog>,
    /// Rises with each new catalog.
    catalog_version: u64,
    random: fastrand::Rng,
    output: Output,
}

/// Tells whether a topic's name may be shown.
pub type Visible = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// Who sent a request.
#[derive(Clone)]
pub struct Caller {
    /// What the client calls itself.
    pub client_id: String,
    /// Where it connected from.
    pub host: String,
    /// The request's version.
    pub version: i16,
    /// The topics that its pattern may match. `None` is all of them.
    pub may_describe: Option<Visible>,
}

/// The answer to a request that may wait for other members.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Answer {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
}

/// What the machine wants done. No answer, here or returned by a call, may leave before all the
/// records given out up to then are committed.
#[derive(Debug, Default)]
pub struct Output {
    /// Records in order. Those of one change must share a batch, to be kept or lost together.
    pub changes: Vec<Vec<Record>>,
    /// Requests whose wait is over.
    pub answers: Vec<(Waiter, Answer)>,
}

impl Groups {
    /// Takes over the groups of a log that has been replayed. Every member gets a fresh session.
    pub fn new(
        settings: Settings,
        store: Store,
        catalog: Arc<Catalog>,
        now: Now,
        seed: u64,
    ) -> Groups {
        let populated = store.groups().filter(|(_, group)| !group.is_empty());
        let populated: Vec<_> = populated.map(|(id, _)| id.clone()).collect();
        let mut groups = Groups {
            next_sweep: now.instant + settings.sweep_interval(),
            settings,
            store,
            live: BTreeMap::new(),
            timers: Timers::new(),
            pending_members: 0,
            markers: BTreeMap::new(),
            catalog,
            catalog_version: 0,
            random: fastrand::Rng::with_seed(seed),
            output: Output::default(),
        };
        for id in populated {
            groups.turn(now, &id, |turn| {
                turn.resume_classic();
                turn.resume_consumers();
            });
        }
        groups
    }

    /// Takes what has gathered since the last call.
    pub fn take_output(&mut self) -> Output {
        std::mem::take(&mut self.output)
    }

    /// All that a replay of the records so far would give.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// When [`Groups::tick`] next has anything to do.
    pub fn deadline(&self) -> Option<Instant> {
        let sweep = (self.store.group_count() > 0).then_some(self.next_sweep);
        self.timers.next().into_iter().chain(sweep).min()
    }

    /// Lets time pass.
    pub fn tick(&mut self, now: Now) {
        while let Some((id, timer)) = self.timers.take_due(now.instant) {
            self.turn(now, &id, |turn| turn.ring(timer));
        }
        if self.next_sweep <= now.instant {
            self.next_sweep = now.instant + self.settings.sweep_interval();
            self.sweep(now);
        }
    }

    /// Takes in the topics as they are now. Members hear of a change at their next heartbeat.
    pub fn set_catalog(&mut self, now: Now, catalog: Arc<Catalog>) {
        if !Arc::ptr_eq(&catalog, &self.catalog) {
            let old = std::mem::replace(&mut self.catalog, catalog);
            self.catalog_version += 1;
            self.forget_deleted_topics(now, &old);
        }
    }
}
