//! Offsets that wait for their transaction's outcome.
//!
//! Invariant: of two commits to one partition, the one that was made later stands, whichever
//! transaction ends first.

use std::collections::BTreeSet;

use larch_protocol::batch::Outcome;
use larch_protocol::{ErrorCode, ProducerId, TxnSerial};

use super::Groups;
use super::record::{Change, Committed, Id, Pending, Place};
use super::store::Group;
use super::turn::Turn;
use crate::{Now, require};

/// How many producers' last markers are remembered.
const MARKERS_MAX: usize = 10_000;

/// The transaction that its coordinator has vouched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Within {
    pub producer: ProducerId,
    pub serial: TxnSerial,
}

impl Groups {
    /// Takes in a transaction's marker: its offsets count, or are dropped. It may be repeated.
    pub fn settle(&mut self, now: Now, ended: Within, outcome: Outcome) {
        let Within { producer, serial } = ended;
        if self.markers.len() >= MARKERS_MAX {
            self.markers.pop_first();
        }
        let last = self.markers.entry(producer).or_default();
        if serial.is_after(*last) {
            *last = serial;
        }
        for id in Vec::<Id>::from_iter(self.store.groups_waiting_for(producer).cloned()) {
            self.turn(now, &id, |turn| turn.settle(ended, outcome));
        }
    }

    /// The transactions that have had offsets waiting since before `wall_ms`.
    pub fn unsettled_since(&self, wall_ms: i64) -> BTreeSet<Within> {
        let all = self.store.groups().flat_map(|(_, group)| &group.pending);
        let old = all.filter(|(_, it)| it.committed.committed_ms < wall_ms);
        old.map(|(&(_, producer), it)| Within { producer, serial: it.serial }).collect()
    }
}

impl Group {
    pub(super) fn pending_at(&self, place: &Place) -> impl Iterator<Item = (ProducerId, &Pending)> {
        let ends = (place.clone(), ProducerId(0))..=(place.clone(), ProducerId(u64::MAX));
        self.pending.range(ends).map(|(&(_, producer), it)| (producer, it))
    }
}

impl Turn<'_> {
    /// The marker may have overtaken the coordinator's word. If this shard has been loaded since,
    /// the offsets are taken, and no marker ever makes them count.
    pub fn check_still_open(&self, Within { producer, serial }: Within) -> Result<(), ErrorCode> {
        let has_ended = self.all.markers.get(&producer).is_some_and(|&last| !serial.is_after(last));
        let mut waiting = self.group().pending.iter().filter(|((_, it), _)| *it == producer);
        let is_overtaken = waiting.any(|(_, it)| it.serial.is_after(serial));
        require(!has_ended && !is_overtaken, ErrorCode::INVALID_TXN_STATE)
    }

    pub fn put_pending(&mut self, place: Place, committed: Committed, within: Within) {
        let last = self.group().pending_at(&place).map(|(_, it)| it.rank).max();
        let rank = last.map_or(0, |it| it.saturating_add(1));
        let pending = Pending { serial: within.serial, rank, committed };
        self.write(Change::Pending(place, within.producer, Some(pending)));
    }

    /// Writes an offset, and drops the waiting ones that it outdates: those up to `rank`.
    pub fn put_offset(&mut self, place: Place, committed: Option<Committed>, rank: u64) {
        let outdated = self.group().pending_at(&place).filter(|(_, it)| it.rank <= rank);
        for producer in Vec::from_iter(outdated.map(|(producer, _)| producer)) {
            self.write(Change::Pending(place.clone(), producer, None));
        }
        if committed.is_some() || self.group().offsets.contains_key(&place) {
            self.write(Change::Offset(place, committed));
        }
    }

    fn settle(&mut self, Within { producer, serial }: Within, outcome: Outcome) {
        let over = self.group().pending.iter();
        let over =
            over.filter(|((_, owner), it)| *owner == producer && !it.serial.is_after(serial));
        for (place, it) in Vec::from_iter(over.map(|((place, _), it)| (place.clone(), it.clone())))
        {
            match outcome == Outcome::Commit && it.serial == serial {
                true => self.put_offset(place, Some(it.committed), it.rank),
                false => self.write(Change::Pending(place, producer, None)),
            }
        }
    }
}
