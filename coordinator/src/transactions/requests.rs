//! What a producer asks: to hold an id, to add partitions to its transaction, and to end that.
//!
//! Invariant: only a producer that holds its id, or is taking it over, changes anything.

use std::collections::BTreeSet;

use larch_protocol::batch::{Marker, Outcome};
use larch_protocol::{ErrorCode, PartitionId, ProducerEpoch, ProducerId, TxnSerial};
use serde::{Deserialize, Serialize};

use super::Transactions;
use super::store::{Entry, PARTITION_BYTES, Phase, Producer, weight};
use crate::{ID_BYTES_MAX, Now, require};

/// The last epoch that a producer is given. The one after it is kept for fencing that producer.
pub const EPOCH_LAST: ProducerEpoch = ProducerEpoch(i16::MAX as u16 - 1);

const FENCED: ErrorCode = ErrorCode::PRODUCER_FENCED;
const BUSY: ErrorCode = ErrorCode::CONCURRENT_TRANSACTIONS;
const UNMAPPED: ErrorCode = ErrorCode::INVALID_PRODUCER_ID_MAPPING;

/// A producer's wish to write to some partitions. It is part of a peer message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Joining {
    pub id: String,
    pub producer: Producer,
    pub partitions: Vec<PartitionId>,
    /// Whether they are to be added. If not, its open transaction must have them all already.
    pub adds: bool,
}

/// How a transaction is ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The producer keeps its epoch, so a late request can pass for one of its next transaction.
    SameEpoch,
    /// It gets a new one (`transaction.version` 2).
    NewEpoch {
        /// An unused id, which it needs if it has reached [`EPOCH_LAST`].
        spare: Option<ProducerId>,
    },
}

impl Transactions {
    /// Gives an id to a new producer and fences the last, or, if the producer says who it `was`,
    /// gives it a new epoch (KIP-360). `spare` is an unused producer id.
    pub fn init(
        &mut self,
        now: Now,
        id: &str,
        timeout_ms: i32,
        was: Option<Producer>,
        spare: ProducerId,
    ) -> Result<Producer, ErrorCode> {
        check_id(id)?;
        let allowed = |&ms: &u32| (1..=self.settings.timeout_max.as_millis()).contains(&ms.into());
        let timeout_ms = u32::try_from(timeout_ms).ok().filter(allowed);
        let timeout_ms = timeout_ms.ok_or(ErrorCode::INVALID_TRANSACTION_TIMEOUT)?;
        let (producer, serial) = match self.store.get(id) {
            None => {
                self.make_room(now, id, weight(id))?;
                (Producer::first(spare), TxnSerial::default())
            }
            Some(entry) => {
                let is_behind = was.is_some() && was == entry.former;
                // While a transaction is open there is no `former`, so a late request ends none.
                require(is_behind || was.is_none_or(|it| it == entry.producer), FENCED)?;
                match entry.phase {
                    Phase::Ongoing => {
                        self.fence(now, id, was.is_some());
                        return Err(BUSY);
                    }
                    Phase::Ending(_) => return Err(BUSY),
                    Phase::Empty if is_behind => return Ok(entry.producer),
                    _ => (entry.producer.bumped().usable(Some(spare))?, entry.serial),
                }
            }
        };
        let (phase, partitions, since_ms) = (Phase::Empty, BTreeSet::new(), now.wall_ms);
        let entry =
            Entry { producer, former: was, timeout_ms, serial, phase, partitions, since_ms };
        self.write(now, id, Some(entry));
        Ok(producer)
    }

    /// Gives the transaction that the partitions belong to, beginning one if they are to be added.
    /// INVALID_TXN_STATE says that they belong to none.
    pub fn join(&mut self, now: Now, joining: &Joining) -> Result<TxnSerial, ErrorCode> {
        let Joining { id, producer, partitions, adds } = joining;
        check_id(id)?;
        let entry = self.store.get(id).ok_or(UNMAPPED)?;
        entry.check_holder(*producer)?;
        let new = partitions.iter().filter(|it| !entry.partitions.contains(it));
        let new = BTreeSet::from_iter(new).len();
        if entry.phase == Phase::Ongoing && new == 0 {
            return Ok(entry.serial);
        }
        require(*adds, ErrorCode::INVALID_TXN_STATE)?;
        let mut entry = match entry.phase {
            Phase::Ending(_) => return Err(BUSY),
            Phase::Ongoing => entry.clone(),
            Phase::Empty | Phase::Ended(_) => Entry {
                former: None,
                serial: entry.serial.next(),
                phase: Phase::Ongoing,
                since_ms: now.wall_ms,
                ..entry.clone()
            },
        };
        self.make_room(now, id, new * PARTITION_BYTES)?;
        entry.partitions.extend(partitions);
        let serial = entry.serial;
        self.write(now, id, Some(entry));
        Ok(serial)
    }

    /// Decides a transaction, and gives what its producer is called from here on. A request that
    /// is repeated before the next transaction begins gets the same answer.
    pub fn end(
        &mut self,
        now: Now,
        id: &str,
        sender: Producer,
        outcome: Outcome,
        ending: Ending,
    ) -> Result<Producer, ErrorCode> {
        check_id(id)?;
        let entry = self.store.get(id).ok_or(UNMAPPED)?;
        let as_decided = |producer| {
            let is_same = entry.phase.outcome() == Some(outcome);
            require(is_same, ErrorCode::INVALID_TXN_STATE).map(|()| producer)
        };
        let Ending::NewEpoch { spare } = ending else {
            entry.check_holder(sender)?;
            if entry.phase != Phase::Ongoing {
                return as_decided(sender);
            }
            self.write(now, id, Some(entry.clone().decided(outcome)));
            return Ok(sender);
        };

        if entry.former == Some(sender) && entry.phase != Phase::Empty {
            // A timeout can have used up the last epoch, and had no spare id.
            let producer = as_decided(entry.producer)?.usable(spare)?;
            if producer != entry.producer {
                require(!entry.phase.is_under_way(), BUSY)?;
                self.write(now, id, Some(Entry { producer, ..entry.clone() }));
            }
            return Ok(producer);
        }
        entry.check_holder(sender)?;
        let bumped = Entry { producer: sender.bumped(), former: Some(sender), ..entry.clone() };
        let ended = match (entry.phase, outcome) {
            (Phase::Ongoing, _) => bumped.decided(outcome),
            (Phase::Ending(_), _) => return Err(BUSY),
            (_, Outcome::Commit) => return Err(ErrorCode::INVALID_TXN_STATE),
            // Its first write may still be on its way, and the new epoch refuses that.
            (_, Outcome::Abort) => {
                Entry { phase: Phase::Ended(outcome), since_ms: now.wall_ms, ..bumped }
            }
        };
        let producer = ended.producer.usable(spare)?;
        self.write(now, id, Some(Entry { producer, ..ended }));
        Ok(producer)
    }
}

impl Entry {
    fn check_holder(&self, sender: Producer) -> Result<(), ErrorCode> {
        require(sender.id == self.producer.id, UNMAPPED)?;
        require(sender == self.producer && sender.epoch <= EPOCH_LAST, FENCED)
    }

    pub(super) fn decided(self, outcome: Outcome) -> Entry {
        let Producer { id: producer, epoch } = self.producer;
        let marker = Marker { producer, epoch, outcome, serial: self.serial };
        Entry { phase: Phase::Ending(marker), ..self }
    }
}

impl Producer {
    /// Reads the wire's form, where negative numbers mean "none".
    pub fn from_wire(id: i64, epoch: i16) -> Option<Producer> {
        Some(Producer { id: ProducerId::from_wire(id)?, epoch: ProducerEpoch::from_wire(epoch)? })
    }

    /// A producer that has just been given its id.
    pub fn first(id: ProducerId) -> Producer {
        Producer { id, epoch: ProducerEpoch(0) }
    }

    pub(super) fn bumped(self) -> Producer {
        Producer { epoch: ProducerEpoch(self.epoch.0.saturating_add(1)), ..self }
    }

    /// Itself, or a new id if its epochs are used up.
    fn usable(self, spare: Option<ProducerId>) -> Result<Producer, ErrorCode> {
        match self.epoch <= EPOCH_LAST {
            true => Ok(self),
            false => spare.map(Producer::first).ok_or(FENCED),
        }
    }
}

fn check_id(id: &str) -> Result<(), ErrorCode> {
    require((1..=ID_BYTES_MAX).contains(&id.len()), ErrorCode::INVALID_REQUEST)
}
