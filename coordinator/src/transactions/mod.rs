//! The transactional ids of one partition of the transaction topic.
//!
//! Invariants:
//! - The [`Store`] changes only by [`Store::apply`], and each record that is applied is also given
//!   out to be written. So replaying the log gives the same store.
//! - A transaction's outcome never changes once it is decided, and its id takes no further one
//!   until every partition has the marker. So a marker is right whichever coordinator sends it.

mod requests;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use larch_protocol::batch::{Marker, Outcome};
use larch_protocol::{ErrorCode, PartitionId, ProducerId};

pub use requests::{EPOCH_LAST, Ending, Joining};
pub use store::{Entry, Id, Phase, Producer, Record, Store};

use crate::timers::Timers;
use crate::{Now, Waiter};

/// How long a request waits for an earlier transaction's markers.
const PATIENCE: Duration = Duration::from_secs(1);

/// How transactions behave.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The longest timeout that a producer may ask for.
    pub timeout_max: Duration,
    /// How long an id that has no transaction is kept.
    pub id_expiry: Duration,
    /// Bytes of all that one partition's ids keep. Past it, those idle for longest expire early.
    pub state_bytes_max: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            timeout_max: Duration::from_hours(1),
            id_expiry: Duration::from_hours(7 * 24),
            state_bytes_max: 32 << 20,
        }
    }
}

/// The state machine.
pub struct Transactions {
    settings: Settings,
    store: Store,
    /// Of the ids whose transaction is open, and of those that have none.
    timeouts: Timers<Id>,
    expiries: Timers<Id>,
    waiting: BTreeMap<Id, Vec<Waiter>>,
    patience: Timers<Id>,
    output: Output,
}

/// What the machine wants done. No answer and no marker may leave before all the records given out
/// up to then are committed.
#[derive(Debug, Default)]
pub struct Output {
    /// Records in order.
    pub records: Vec<Record>,
    /// Markers to write.
    pub deliveries: Vec<Delivery>,
    /// Requests whose wait is over.
    pub woken: Vec<Waiter>,
}

/// A marker that must be committed in each of some partitions, before [`Transactions::delivered`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Delivery {
    pub id: Id,
    pub marker: Marker,
    pub partitions: Vec<PartitionId>,
}

impl Transactions {
    /// Takes over the ids of a log that has been replayed. What was decided is delivered again.
    pub fn new(settings: Settings, store: Store, now: Now) -> Transactions {
        let ids = Vec::from_iter(store.entries().map(|(id, _)| id.clone()));
        let mut all = Transactions {
            settings,
            store,
            timeouts: Timers::new(),
            expiries: Timers::new(),
            waiting: BTreeMap::new(),
            patience: Timers::new(),
            output: Output::default(),
        };
        ids.into_iter().for_each(|id| all.pursue(now, id));
        all
    }

    /// Takes what has gathered since the last call.
    pub fn take_output(&mut self) -> Output {
        std::mem::take(&mut self.output)
    }

    /// All that a replay of the records so far would give.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// When [`Transactions::tick`] next has anything to do.
    pub fn deadline(&self) -> Option<Instant> {
        [&self.timeouts, &self.expiries, &self.patience].into_iter().filter_map(Timers::next).min()
    }

    /// Lets time pass.
    pub fn tick(&mut self, now: Now) {
        while let Some(id) = self.timeouts.take_due(now.instant) {
            // Nobody has replaced its producer, which may go on once it hears of the abort.
            self.fence(now, &id, true);
        }
        while let Some(id) = self.expiries.take_due(now.instant) {
            self.write(now, &id, None);
        }
        while let Some(id) = self.patience.take_due(now.instant) {
            self.wake(&id);
        }
    }

    /// Hears that a [`Delivery`] is done.
    pub fn delivered(&mut self, now: Now, id: &str, marker: Marker) {
        if let Some(entry) = self.store.get(id).filter(|it| it.phase == Phase::Ending(marker)) {
            let (phase, partitions) = (Phase::Ended(marker.outcome), BTreeSet::new());
            let ended = Entry { phase, partitions, since_ms: now.wall_ms, ..*entry };
            self.write(now, id, Some(ended));
            self.wake(id);
        }
    }

    /// Wakes `waiter` once a request that got CONCURRENT_TRANSACTIONS is worth repeating, or else
    /// after a second.
    pub fn await_markers(&mut self, now: Now, id: &str, waiter: Waiter) {
        if !self.store.get(id).is_some_and(|it| matches!(it.phase, Phase::Ending(_))) {
            return self.output.woken.push(waiter);
        }
        let id = Id::from(id);
        if !self.patience.is_set(&id) {
            self.patience.set(id.clone(), now.instant + PATIENCE);
        }
        self.waiting.entry(id).or_default().push(waiter);
    }

    /// Those of `open` to which this coordinator is sure to send a marker.
    pub fn claims(
        &self,
        open: &BTreeSet<(ProducerId, PartitionId)>,
    ) -> Vec<(ProducerId, PartitionId)> {
        let all = self.store.entries().flat_map(|(_, entry)| {
            let producer = match entry.phase {
                Phase::Ending(marker) => marker.producer,
                _ => entry.producer.id,
            };
            entry.partitions.iter().map(move |&partition| (producer, partition))
        });
        all.filter(|it| open.contains(it)).collect()
    }

    /// Aborts an open transaction under a new epoch, so that its producer can add nothing to it.
    fn fence(&mut self, now: Now, id: &str, may_go_on: bool) {
        let Some(entry) = self.store.get(id) else { return };
        let former = may_go_on.then_some(entry.producer);
        let fenced = Entry { producer: entry.producer.bumped(), former, ..entry.clone() };
        self.write(now, id, Some(fenced.decided(Outcome::Abort)));
    }

    /// Lets idle ids other than `keep` go until the store can take `bytes` more. If that would not
    /// be enough, none goes.
    fn make_room(&mut self, now: Now, keep: &str, bytes: usize) -> Result<(), ErrorCode> {
        let mut excess = (self.store.bytes() + bytes).saturating_sub(self.settings.state_bytes_max);
        let mut going = Vec::new();
        let mut idle = self.expiries.soonest_first().filter(|id| ***id != *keep);
        while excess > 0 {
            let id = idle.next().ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
            excess = excess.saturating_sub(store::weight(id));
            going.push(id.clone());
        }
        drop(idle);
        going.iter().for_each(|id| self.write(now, id, None));
        Ok(())
    }

    fn write(&mut self, now: Now, id: &str, entry: Option<Entry>) {
        let record = Record { id: id.into(), entry };
        self.store.apply(record.clone());
        self.pursue(now, record.id.clone());
        self.output.records.push(record);
    }

    /// Sets off whatever takes an id out of its phase, so that none stays there for ever.
    fn pursue(&mut self, now: Now, id: Id) {
        self.timeouts.cancel(id.clone());
        self.expiries.cancel(id.clone());
        let Some(entry) = self.store.get(&id) else { return };
        // Another broker's clock may have been ahead of this one's.
        let age = Duration::from_millis(now.wall_ms.saturating_sub(entry.since_ms).max(0) as u64);
        let after = |span: Duration| now.instant + span.saturating_sub(age);
        match entry.phase {
            Phase::Ongoing => {
                self.timeouts.set(id, after(Duration::from_millis(entry.timeout_ms.into())));
            }
            Phase::Ending(marker) => {
                let partitions = entry.partitions.iter().copied().collect();
                self.output.deliveries.push(Delivery { id, marker, partitions });
            }
            Phase::Empty | Phase::Ended(_) => self.expiries.set(id, after(self.settings.id_expiry)),
        }
    }

    fn wake(&mut self, id: &str) {
        if let Some((id, waiters)) = self.waiting.remove_entry(id) {
            self.patience.cancel(id);
            self.output.woken.extend(waiters);
        }
    }
}
