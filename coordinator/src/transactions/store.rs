//! What the log says of each transactional id: one record under each.
//!
//! Invariant: the store depends only on the last record under each key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::batch::{Marker, Outcome};
use larch_protocol::{PartitionId, ProducerEpoch, ProducerId, TxnSerial};
use serde::{Deserialize, Serialize};

use crate::codec::{BadRecord, Encoded, pack, unpack};

/// What an id counts for beside its name, and each partition of its transaction.
const ENTRY_BYTES: usize = 256;
pub(super) const PARTITION_BYTES: usize = 32;

/// A transactional id.
pub type Id = Arc<str>;

/// What a producer calls itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

/// A transactional id's producer, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The only producer that may use the id.
    pub producer: Producer,
    /// What that same producer was called before, while it may not have heard of the change.
    pub former: Option<Producer>,
    /// How long each of its transactions may stay open.
    pub timeout_ms: u32,
    /// The number of its latest transaction.
    pub serial: TxnSerial,
    /// How far that has come.
    pub phase: Phase,
    /// What it may have written to. Empty once it has ended.
    pub partitions: BTreeSet<PartitionId>,
    /// When it began, or, if none is under way, when the id was last used.
    pub since_ms: i64,
}

/// How far a transaction has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// This producer has had none.
    Empty,
    /// It is open.
    Ongoing,
    /// It is decided, and this marker has yet to reach all its partitions.
    Ending(Marker),
    /// It has.
    Ended(Outcome),
}

impl Phase {
    /// Kafka's names of states, of which Larch never shows the last two.
    pub const NAMES: [&str; 8] = [
        "Empty",
        "Ongoing",
        "PrepareAbort",
        "PrepareCommit",
        "CompleteAbort",
        "CompleteCommit",
        "PrepareEpochFence",
        "Dead",
    ];

    /// Kafka's name for it.
    pub fn name(self) -> &'static str {
        Self::NAMES[match self {
            Phase::Empty => 0,
            Phase::Ongoing => 1,
            Phase::Ending(marker) => 2 + marker.outcome as usize,
            Phase::Ended(outcome) => 4 + outcome as usize,
        }]
    }

    /// Whether a transaction has begun and some partition may still have it open.
    pub fn is_under_way(self) -> bool {
        matches!(self, Phase::Ongoing | Phase::Ending(_))
    }

    pub(super) fn outcome(self) -> Option<Outcome> {
        match self {
            Phase::Empty | Phase::Ongoing => None,
            Phase::Ending(Marker { outcome, .. }) | Phase::Ended(outcome) => Some(outcome),
        }
    }
}

/// One record of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) id: Id,
    /// `None` is a tombstone.
    pub(super) entry: Option<Entry>,
}

impl Record {
    /// Its key and value.
    pub fn encode(&self) -> Encoded {
        (pack(&self.id), self.entry.as_ref().map(pack))
    }

    /// Reads what [`Record::encode`] gave.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Record, BadRecord> {
        Ok(Record { id: unpack(key)?, entry: value.map(unpack).transpose()? })
    }
}

/// Transactional ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    entries: BTreeMap<Id, Entry>,
    bytes: usize,
}

impl Store {
    /// Takes in a record, whether it is new or replayed.
    pub fn apply(&mut self, Record { id, entry }: Record) {
        let weigh = |it: &Entry| weight(&id) + it.partitions.len() * PARTITION_BYTES;
        self.bytes += entry.as_ref().map_or(0, weigh);
        let old = match entry {
            Some(entry) => self.entries.insert(id.clone(), entry),
            None => self.entries.remove(&id),
        };
        self.bytes -= old.as_ref().map_or(0, weigh);
    }

    /// One id's entry.
    pub fn get(&self, id: &str) -> Option<&Entry> {
        self.entries.get(id)
    }

    /// Every id, in order.
    pub fn entries(&self) -> impl Iterator<Item = (&Id, &Entry)> {
        self.entries.iter()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

/// What an id without a transaction counts for in [`Store::bytes`].
pub(super) fn weight(id: &str) -> usize {
    ENTRY_BYTES + id.len()
}
