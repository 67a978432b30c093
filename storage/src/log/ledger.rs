//! What one segment's batches say about transactions. It is a part of the segment's index.
//!
//! Invariant: it follows from that segment alone, so it is right wherever an index is, and is
//! rebuilt as one is. A transaction that both begins and commits in the segment leaves no entry of
//! its own.

use std::collections::BTreeMap;
use std::ops::Range;

use larch_protocol::batch::{Control, Header, Outcome};
use larch_protocol::{Offset, ProducerEpoch, ProducerId};
use serde::{Deserialize, Serialize};

/// A segment rolls once its ledger has this many entries.
pub(super) const ENTRIES_MAX: u32 = 16_384;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// In the order of their ends.
    hidden: Vec<Stretch>,
    /// The records that no marker follows here.
    pub open: BTreeMap<ProducerId, Begun>,
    pub ended: BTreeMap<ProducerId, Ends>,
}

/// One producer's records from `first` up to `end`, which do not count as committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub producer: ProducerId,
    pub first: Offset,
    pub end: Offset,
    pub fate: Fate,
}

/// What lies at a stretch's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Fate {
    /// An abort marker.
    Aborted,
    /// A settlement that aborts it, which clients do not understand.
    Settled,
    /// Offsets that the index has never seen. They may hold its marker.
    Unknown,
    /// The log's end.
    Open,
}

/// A transaction's records so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Begun {
    pub first: Offset,
    /// None of them lies at or after this.
    pub end: Offset,
    pub epoch: ProducerEpoch,
}

/// One producer's markers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ends {
    /// The first, which decides what earlier segments have left open.
    pub first: (Offset, Outcome),
    last: Offset,
    /// No marker but the last lies after this.
    previous: Option<Offset>,
    /// What the last one ended.
    begun: Option<Begun>,
}

impl Ledger {
    pub fn note(&mut self, header: &Header, control: Option<&Control>) {
        let (at, end) = (header.base_offset, header.end_offset());
        if let Some(control) = control {
            let fate =
                if matches!(control, Control::Marker(_)) { Fate::Aborted } else { Fate::Settled };
            for (producer, outcome) in control.endings() {
                let (begun, known) = (self.open.remove(&producer), self.ended.get(&producer));
                if let Some(Begun { first, .. }) = begun.filter(|_| outcome == Outcome::Abort) {
                    self.hidden.push(Stretch { producer, first, end: at, fate });
                }
                let first = known.map_or((at, outcome), |known| known.first);
                let previous = known.map(|known| known.last);
                self.ended.insert(producer, Ends { first, last: at, previous, begun });
            }
        } else if let Some(stamp) = header.transaction() {
            let first = self.open.get(&stamp.id).map_or(at, |begun| begun.first);
            self.open.insert(stamp.id, Begun { first, end, epoch: stamp.epoch });
        }
    }

    /// Notes that the batches from `end` up to the next one are missing.
    pub fn note_gap(&mut self, end: Offset) {
        for (&producer, &Begun { first, .. }) in &self.open {
            self.hidden.push(Stretch { producer, first, end, fate: Fate::Unknown });
        }
    }

    /// The stretches that end in this segment, and reach into `offsets`.
    pub fn hidden_in(&self, offsets: Range<Offset>) -> impl Iterator<Item = Stretch> {
        let later = &self.hidden[self.hidden.partition_point(|it| it.end < offsets.start)..];
        later.iter().copied().filter(move |it| it.first < offsets.end)
    }

    /// As it was at `end`. `None` if that takes back two markers of one producer, and only the
    /// batches can tell. A coordinator sends none before the last is committed, so that is rare.
    pub fn before(mut self, end: Offset) -> Option<Ledger> {
        self.hidden.retain(|stretch| stretch.end < end);
        for (&producer, ends) in self.ended.iter_mut().filter(|(_, ends)| ends.last >= end) {
            if ends.previous >= Some(end) {
                return None;
            }
            self.open.extend(ends.begun.take().map(|begun| (producer, begun)));
            ends.last = ends.previous.unwrap_or(ends.last);
        }
        self.ended.retain(|_, ends| ends.first.0 < end);
        self.open.retain(|_, begun| begun.first < end);
        self.open.values_mut().for_each(|begun| begun.end = begun.end.min(end));
        Some(self)
    }

    /// Brings the transactions that earlier segments have left open up to this one's end.
    pub fn carry(&self, open: &mut BTreeMap<ProducerId, Begun>) {
        open.retain(|producer, _| !self.ended.contains_key(producer));
        for (&producer, &begun) in &self.open {
            let first = open.get(&producer).map_or(begun.first, |earlier| earlier.first);
            open.insert(producer, Begun { first, ..begun });
        }
    }

    pub fn entries(&self) -> u32 {
        (self.hidden.len() + self.open.len() + self.ended.len()) as u32
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries() as usize * size_of::<(ProducerId, Ends)>()
    }
}
