//! Which batches a log takes from a producer: by its epoch, its last five batches and its markers.
//!
//! Invariant: it describes exactly the batches before the log's end, less producers that expired.

use std::collections::{BTreeMap, VecDeque};

use larch_protocol::batch::{Admitted, Control, Header, Marker, ProducerStamp};
use larch_protocol::{Offset, ProducerEpoch, ProducerId, TxnSerial};
use serde::{Deserialize, Serialize};

use super::Appended;
use super::transactions::{OpenTransaction, Transactions};
use crate::files::Format;

/// A client has at most this many batches in flight, so no retry is older.
const BATCHES_KEPT: usize = 5;
/// Only the last may be uncommitted, so one is left after a truncation.
const MARKERS_KEPT: usize = 2;
/// By the broker's clock, so that records with old timestamps keep their producer known.
const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// Past this many without an open transaction, the tenth that has been idle longest is forgotten early.
const PRODUCERS_MAX: usize = 100_000;

/// Why an idempotent batch is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum SequenceError {
    #[error("producer {id} sent epoch {sent}, and has since written with epoch {current}")]
    StaleEpoch { id: ProducerId, sent: ProducerEpoch, current: ProducerEpoch },
    #[error("producer {id} sent sequence number {sent}, and {expected} comes next")]
    OutOfOrder { id: ProducerId, sent: i32, expected: i32 },
    #[error("producer {id} sent sequence number {sent}, which it used in an earlier transaction")]
    Reused { id: ProducerId, sent: i32 },
    #[error("the batch before this one of producer {id} was not stored; send them again in order")]
    Overtakes { id: ProducerId },
    #[error("the batch of producer {id} belongs to no transaction that is open in this partition")]
    NotInTransaction { id: ProducerId },
    #[error("producer {id} has a transaction open, and sent a batch outside it")]
    InTransaction { id: ProducerId },
}

/// What a log remembers of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerState {
    /// The producer.
    pub id: ProducerId,
    /// The highest epoch of its batches and markers.
    pub epoch: ProducerEpoch,
    /// That of its last record, or -1 if it has none in this epoch.
    pub last_sequence: i32,
    /// The largest timestamp in its last batch or marker.
    pub last_timestamp: i64,
    /// That of its last marker.
    pub last_serial: Option<TxnSerial>,
    /// The first offset of its open transaction.
    pub open_since: Option<Offset>,
}

/// What is saved of a log's producers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProducerFile {
    pub(crate) producers: Producers,
    pub(crate) transactions: Transactions,
}

impl ProducerFile {
    pub(crate) const NAME: &str = "producers";
}

impl Format for ProducerFile {
    const KIND: [u8; 4] = *b"PROD";
    const VERSION: u16 = 1;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Producers {
    known: BTreeMap<ProducerId, Producer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Producer {
    /// That of `recent`. A marker may have raised it since.
    epoch: ProducerEpoch,
    last_seen_ms: i64,
    last_timestamp: i64,
    recent: VecDeque<Sent>,
    markers: Vec<Marked>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Sent {
    sequence: i32,
    next_sequence: i32,
    stored: Appended,
}

/// A marker, with the highest epoch and the latest serial of the markers up to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Marked {
    at: Offset,
    epoch: ProducerEpoch,
    serial: TxnSerial,
}

impl Producers {
    /// Returns where the batch is stored already, if it is a retry.
    pub(crate) fn check(
        &self,
        batch: &Admitted,
        transactions: &Transactions,
    ) -> Result<Option<Appended>, SequenceError> {
        let Some(ProducerStamp { id, epoch, .. }) = batch.header().producer else {
            return Ok(None);
        };
        let sequence = self.check_sequence(batch.header());
        if let Ok(Some(_)) | Err(SequenceError::StaleEpoch { .. }) = sequence {
            return sequence;
        }
        let belongs = match (batch.header().is_transactional(), transactions.get(id)) {
            (false, None) => return sequence,
            (false, Some(_)) => return Err(SequenceError::InTransaction { id }),
            (true, Some(open)) => open.epoch == epoch,
            (true, None) => batch.vouched_for.is_some(),
        };
        match belongs && !self.is_overtaken(id, batch) {
            // Its numbers prove nothing, since an aborted batch may have had the earlier one's.
            true if batch.awaits_predecessor && transactions.get(id).is_none() => {
                Err(SequenceError::Overtakes { id })
            }
            true => sequence,
            false => Err(SequenceError::NotInTransaction { id }),
        }
    }

    /// Returns where the producer's last marker is, if this one is a late or repeated copy.
    pub(crate) fn check_marker(
        &self,
        &Marker { producer: id, serial, .. }: &Marker,
        ends_only: Option<Offset>,
        transactions: &Transactions,
    ) -> Result<Option<Appended>, SequenceError> {
        if ends_only.is_some() {
            let is_that_one = transactions.get(id).map(|open| open.first) == ends_only;
            return if is_that_one {
                Ok(None)
            } else {
                Err(SequenceError::NotInTransaction { id })
            };
        }
        let last = self.last_marker(id).filter(|last| !serial.is_after(last.serial));
        Ok(last.map(|last| Appended { base: last.at, end: last.at + 1, append_time_ms: None }))
    }

    fn check_sequence(&self, header: &Header) -> Result<Option<Appended>, SequenceError> {
        let Some(ProducerStamp { id, epoch, base_sequence: sent }) = header.producer else {
            return Ok(None);
        };
        // Its earlier batches may have expired, so an unknown producer may start anywhere.
        let Some(known) = self.known.get(&id) else { return Ok(None) };
        let current = known.current_epoch();
        if epoch < current {
            return Err(SequenceError::StaleEpoch { id, sent: epoch, current });
        }
        let expected = match known.recent.back() {
            Some(last) if epoch == known.epoch => {
                let same =
                    |old: &&Sent| (old.sequence, old.next_sequence) == (sent, next(header, sent));
                // No client retries past a marker. After an abort librdkafka may give new records
                // the numbers of stored ones, and to call those a retry would lose them.
                let since = self.after_last_marker(id).0;
                if known.recent.iter().any(|old| old.sequence == sent && old.stored.base < since) {
                    return Err(SequenceError::Reused { id, sent });
                }
                if let Some(old) = known.recent.iter().find(same) {
                    return Ok(Some(old.stored));
                }
                last.next_sequence
            }
            None if epoch == current => sent,
            _ => 0,
        };
        if sent == expected {
            Ok(None)
        } else {
            Err(SequenceError::OutOfOrder { id, sent, expected })
        }
    }

    /// Whether the transaction that the coordinator vouched for has ended since (KIP-890).
    fn is_overtaken(&self, id: ProducerId, batch: &Admitted) -> bool {
        batch.vouched_for.is_some_and(|serial| !serial.is_after(self.after_last_marker(id).1))
    }

    /// Whether a batch is sure to be new and in order once those in `before`, which hold no marker,
    /// have been stored.
    pub(crate) fn continues(
        &self,
        before: &[Header],
        batch: &Admitted,
        transactions: &Transactions,
    ) -> bool {
        let header = batch.header();
        let Some(stamp) = header.producer else { return true };
        let next_stamp = |earlier: &Header| {
            let known = earlier.producer.filter(|it| it.id == stamp.id)?;
            let base_sequence = next(earlier, known.base_sequence);
            Some((ProducerStamp { base_sequence, ..known }, earlier.is_transactional()))
        };
        match before.iter().rev().find_map(next_stamp) {
            _ if header.is_control() || self.is_overtaken(stamp.id, batch) => false,
            Some(expected) => (stamp, header.is_transactional()) == expected,
            None => self.knows(stamp.id) && self.check(batch, transactions) == Ok(None),
        }
    }

    /// Notes a batch that is in the log, with its offsets stamped, here and in `transactions`.
    pub(crate) fn record(
        &mut self,
        header: &Header,
        control: Option<&Control>,
        transactions: &mut Transactions,
        now_ms: i64,
    ) {
        let at = header.base_offset;
        if let Some(control) = control {
            control.endings().for_each(|(id, _)| transactions.end(id, at));
        }
        let Some(ProducerStamp { id, epoch, base_sequence: sequence }) = header.producer else {
            return;
        };
        if header.is_control() && control.is_none() {
            return;
        }
        let producer = self.known.entry(id).or_default();
        (producer.last_seen_ms, producer.last_timestamp) = (now_ms, header.max_timestamp);
        if let Some(Control::Marker(Marker { serial, .. })) = control {
            producer.mark(Marked { at, epoch, serial: *serial });
        } else {
            if std::mem::replace(&mut producer.epoch, epoch) != epoch {
                producer.recent.clear();
            }
            if producer.recent.len() == BATCHES_KEPT {
                producer.recent.pop_front();
            }
            let (next_sequence, stored) = (next(header, sequence), Appended::of(header));
            producer.recent.push_back(Sent { sequence, next_sequence, stored });
        }
        if header.transaction().is_some() {
            let last_serial = producer.markers.last().map(|it| it.serial).unwrap_or_default();
            let (producer, first, since_ms) = (id, at, now_ms);
            transactions.extend(OpenTransaction { producer, epoch, first, since_ms, last_serial });
        }
        if self.known.len() > PRODUCERS_MAX + transactions.count() {
            self.forget_the_idlest(transactions);
        }
    }

    /// Takes in what `other` knows of batches that were missing here.
    pub(crate) fn absorb(&mut self, other: Producers) {
        for (id, mut theirs) in other.known {
            let ours = self.known.entry(id).or_default();
            if theirs.end() > ours.end() {
                ours.last_timestamp = theirs.last_timestamp;
            }
            ours.last_seen_ms = ours.last_seen_ms.max(theirs.last_seen_ms);
            if theirs.batches_epoch() > ours.batches_epoch() {
                (ours.epoch, ours.recent) = (theirs.epoch, theirs.recent);
            } else if theirs.batches_epoch() == ours.batches_epoch() {
                let both = theirs.recent.iter().chain(&ours.recent);
                let both = BTreeMap::from_iter(both.map(|&sent| (sent.stored.base, sent)));
                let older = both.len().saturating_sub(BATCHES_KEPT);
                ours.recent = both.into_values().skip(older).collect();
            }
            theirs.markers.append(&mut ours.markers);
            let both = BTreeMap::from_iter(theirs.markers.into_iter().map(|it| (it.at, it)));
            both.into_values().for_each(|marker| ours.mark(marker));
        }
    }

    /// Whether it remembers a batch of the producer's own.
    pub(crate) fn knows(&self, id: ProducerId) -> bool {
        self.known.get(&id).is_some_and(|producer| !producer.recent.is_empty())
    }

    /// The offset after the producer's last marker, and its last serial. Both are 0 without one.
    pub(crate) fn after_last_marker(&self, id: ProducerId) -> (Offset, TxnSerial) {
        self.last_marker(id).map(|last| (last.at + 1, last.serial)).unwrap_or_default()
    }

    fn last_marker(&self, id: ProducerId) -> Option<&Marked> {
        self.known.get(&id)?.markers.last()
    }

    pub(crate) fn states(&self, transactions: &Transactions) -> Vec<ProducerState> {
        let state = |(&id, producer): (&ProducerId, &Producer)| {
            let epoch = producer.current_epoch();
            let last = producer.recent.back().filter(|_| epoch == producer.epoch);
            ProducerState {
                id,
                epoch,
                last_sequence: last.map_or(-1, |it| it.next_sequence.wrapping_sub(1) & i32::MAX),
                last_timestamp: producer.last_timestamp,
                last_serial: producer.markers.last().map(|it| it.serial),
                open_since: transactions.get(id).map(|open| open.first),
            }
        };
        self.known.iter().map(state).collect()
    }

    pub(crate) fn expire(&mut self, transactions: &Transactions, now_ms: i64) {
        self.known.retain(|&id, producer| {
            now_ms.saturating_sub(producer.last_seen_ms) < EXPIRY_MS
                || transactions.get(id).is_some()
        });
    }

    /// Whether any remembered batch reaches past `offset`.
    pub(crate) fn any_past(&self, offset: Offset) -> bool {
        self.known.values().any(|producer| producer.end() > offset)
    }

    /// The first offsets of each producer's last batches and last marker, up to `end`.
    pub(crate) fn batches_before(&self, end: Offset) -> impl Iterator<Item = Offset> {
        let all = self.known.values().flat_map(|producer| {
            let batches = producer.recent.iter().map(|sent| sent.stored.base);
            batches.chain(producer.markers.last().map(|last| last.at))
        });
        all.filter(move |&base| base < end)
    }

    /// Forgets the batches past `end`, and the producers that then have none. A batch that its
    /// client could still send again is among the last five, so no retry is stored twice.
    pub(crate) fn undo_past(&mut self, end: Offset) {
        self.known.retain(|_, producer| {
            producer.recent.retain(|sent| sent.stored.end <= end);
            producer.markers.retain(|marker| marker.at < end);
            producer.end() > Offset(0)
        });
    }

    fn forget_the_idlest(&mut self, transactions: &Transactions) {
        let is_idle = |id: &ProducerId| transactions.get(*id).is_none();
        let idle = self.known.iter().filter(|(id, _)| is_idle(id));
        let mut ends: Vec<_> = idle.map(|(_, producer)| producer.end()).collect();
        let (_, &mut cutoff, _) = ends.select_nth_unstable(PRODUCERS_MAX / 10);
        self.known.retain(|id, producer| producer.end() > cutoff || !is_idle(id));
    }
}

impl Producer {
    fn end(&self) -> Offset {
        let marker = self.markers.last().map(|last| last.at + 1);
        self.recent.back().map(|last| last.stored.end).max(marker).unwrap_or_default()
    }

    fn batches_epoch(&self) -> Option<ProducerEpoch> {
        self.recent.back().map(|_| self.epoch)
    }

    fn current_epoch(&self) -> ProducerEpoch {
        self.batches_epoch().max(self.markers.last().map(|last| last.epoch)).unwrap_or_default()
    }

    fn mark(&mut self, mut new: Marked) {
        if let Some(last) = self.markers.last() {
            new.epoch = new.epoch.max(last.epoch);
            new.serial = if new.serial.is_after(last.serial) { new.serial } else { last.serial };
        }
        if self.markers.len() == MARKERS_KEPT {
            self.markers.remove(0);
        }
        self.markers.push(new);
    }
}

fn next(header: &Header, sequence: i32) -> i32 {
    ProducerStamp::sequence_after(sequence, header.last_offset_delta + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(id: u64, epoch: u16, base_sequence: i32, offset: u64) -> Header {
        let producer =
            ProducerStamp { id: ProducerId(id), epoch: ProducerEpoch(epoch), base_sequence };
        let (base_offset, producer) = (Offset(offset), Some(producer));
        Header { base_offset, last_offset_delta: 1, producer, ..Header::default() }
    }

    fn record(producers: &mut Producers, header: &Header, now_ms: i64) {
        producers.record(header, None, &mut Transactions::default(), now_ms);
    }

    #[test]
    fn the_last_five_batches_are_known_as_retries_and_the_sixth_is_out_of_order() {
        let mut producers = Producers::default();
        (0..6).for_each(|n| record(&mut producers, &batch(1, 0, 2 * n, 100 + 2 * n as u64), 0));
        assert_eq!(
            producers.check_sequence(&batch(1, 0, 2, 0)).unwrap().unwrap().base,
            Offset(102)
        );
        let refused = SequenceError::OutOfOrder { id: ProducerId(1), sent: 0, expected: 12 };
        assert_eq!(producers.check_sequence(&batch(1, 0, 0, 0)), Err(refused));
    }

    #[test]
    fn undoing_a_tail_keeps_the_retries_before_it_and_takes_the_rest_again() {
        let mut producers = Producers::default();
        (0..4).for_each(|n| record(&mut producers, &batch(1, 0, 2 * n, 2 * n as u64), 0));
        record(&mut producers, &batch(2, 0, 0, 8), 0);
        producers.undo_past(Offset(4));
        assert_eq!(producers.check_sequence(&batch(1, 0, 2, 0)).unwrap().unwrap().base, Offset(2));
        assert_eq!(producers.check_sequence(&batch(1, 0, 4, 0)), Ok(None));
        assert!(producers.check_sequence(&batch(1, 0, 6, 0)).is_err());
        assert!(!producers.knows(ProducerId(2)));
    }

    #[test]
    fn sequence_numbers_wrap_and_a_new_epoch_starts_at_zero() {
        let mut producers = Producers::default();
        record(&mut producers, &batch(1, 3, i32::MAX, 0), 0);
        assert_eq!(producers.check_sequence(&batch(1, 3, 1, 0)), Ok(None));
        assert_eq!(producers.check_sequence(&batch(1, 4, 0, 0)), Ok(None));
        assert!(matches!(
            producers.check_sequence(&batch(1, 4, 1, 0)),
            Err(SequenceError::OutOfOrder { .. })
        ));
        assert!(matches!(
            producers.check_sequence(&batch(1, 2, 1, 0)),
            Err(SequenceError::StaleEpoch { .. })
        ));
    }

    #[test]
    fn producers_are_bounded_by_age_and_by_count() {
        let mut producers = Producers::default();
        (0..=PRODUCERS_MAX as u64)
            .for_each(|id| record(&mut producers, &batch(id, 0, 0, 2 * id), 5));
        assert!(producers.known.len() < PRODUCERS_MAX);
        assert!(producers.known.contains_key(&ProducerId(PRODUCERS_MAX as u64)));
        producers.expire(&Transactions::default(), 5 + EXPIRY_MS);
        assert!(producers.known.is_empty());
    }

    #[test]
    fn a_producer_with_an_open_transaction_is_neither_evicted_nor_expired() {
        let (mut producers, open) = (Producers::default(), &mut Transactions::default());
        producers.record(&Header { attributes: 1 << 4, ..batch(0, 0, 0, 0) }, None, open, 5);
        for id in 1..=PRODUCERS_MAX as u64 + 1 {
            producers.record(&batch(id, 0, 0, 2 * id), None, open, 5);
        }
        assert!(producers.knows(ProducerId(0)) && !producers.knows(ProducerId(1)));
        producers.expire(open, 5 + EXPIRY_MS);
        assert_eq!(Vec::from_iter(producers.known.keys()), [&ProducerId(0)]);
    }
}
