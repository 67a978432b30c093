//! What idempotence needs: each producer's epoch and its last five batches in this log.
//!
//! Invariant: it describes exactly the batches before the log's end, less producers that expired.

use std::collections::{BTreeMap, VecDeque};

use larch_protocol::batch::{Header, ProducerStamp};
use larch_protocol::{Offset, ProducerEpoch, ProducerId};
use serde::{Deserialize, Serialize};

use super::Appended;
use crate::files::Format;

/// A client has at most this many batches in flight, so no retry is older.
const BATCHES_KEPT: usize = 5;
/// By the broker's clock, so that records with old timestamps keep their producer known.
const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// Past this, the tenth that has been idle longest is forgotten early.
const PRODUCERS_MAX: usize = 100_000;

/// Why an idempotent batch is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum SequenceError {
    #[error("producer {id} sent epoch {sent}, and has since written with epoch {current}")]
    StaleEpoch { id: ProducerId, sent: ProducerEpoch, current: ProducerEpoch },
    #[error("producer {id} sent sequence number {sent}, and {expected} comes next")]
    OutOfOrder { id: ProducerId, sent: i32, expected: i32 },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Producers {
    known: BTreeMap<ProducerId, Producer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Producer {
    epoch: ProducerEpoch,
    last_seen_ms: i64,
    recent: VecDeque<Sent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Sent {
    sequence: i32,
    next_sequence: i32,
    stored: Appended,
}

impl Format for Producers {
    const KIND: [u8; 4] = *b"PROD";
    const VERSION: u16 = 1;
}

impl Producers {
    pub(crate) const NAME: &str = "producers";

    /// Returns where the batch is stored already, if it is a retry.
    pub(crate) fn check(&self, header: &Header) -> Result<Option<Appended>, SequenceError> {
        let Some(ProducerStamp { id, epoch, base_sequence: sent }) = header.producer else {
            return Ok(None);
        };
        // Its earlier batches may have expired, so an unknown producer may start anywhere.
        let Some(known) = self.known.get(&id) else { return Ok(None) };
        if epoch < known.epoch {
            return Err(SequenceError::StaleEpoch { id, sent: epoch, current: known.epoch });
        }
        let mut expected = 0;
        if epoch == known.epoch {
            let same =
                |old: &&Sent| (old.sequence, old.next_sequence) == (sent, next(header, sent));
            if let Some(old) = known.recent.iter().find(same) {
                return Ok(Some(old.stored));
            }
            expected = known.recent.back().map_or(sent, |last| last.next_sequence);
        }
        if sent == expected {
            Ok(None)
        } else {
            Err(SequenceError::OutOfOrder { id, sent, expected })
        }
    }

    /// Whether a batch is sure to be new and in order once those in `before` have been stored.
    pub(crate) fn continues(&self, before: &[Header], header: &Header) -> bool {
        let Some(stamp) = header.producer else { return true };
        let next_stamp = |earlier: &Header| {
            let known = earlier.producer.filter(|it| it.id == stamp.id)?;
            Some(ProducerStamp { base_sequence: next(earlier, known.base_sequence), ..known })
        };
        match before.iter().rev().find_map(next_stamp) {
            Some(expected) => stamp == expected,
            None => self.knows(stamp.id) && self.check(header) == Ok(None),
        }
    }

    /// Notes a batch that is in the log, with its offsets stamped.
    pub(crate) fn record(&mut self, header: &Header, now_ms: i64) {
        let Some(ProducerStamp { id, epoch, base_sequence: sequence }) = header.producer else {
            return;
        };
        let fresh = || Producer { epoch, last_seen_ms: now_ms, recent: VecDeque::new() };
        let producer = self.known.entry(id).or_insert_with(fresh);
        if producer.epoch != epoch {
            *producer = fresh();
        }
        if producer.recent.len() == BATCHES_KEPT {
            producer.recent.pop_front();
        }
        let (next_sequence, stored) = (next(header, sequence), Appended::of(header));
        producer.recent.push_back(Sent { sequence, next_sequence, stored });
        producer.last_seen_ms = now_ms;
        if self.known.len() > PRODUCERS_MAX {
            self.forget_the_idlest();
        }
    }

    /// Takes in what `other` knows of batches that were missing here.
    pub(crate) fn absorb(&mut self, other: Producers) {
        for (id, mut theirs) in other.known {
            match self.known.remove(&id) {
                Some(ours) if ours.epoch > theirs.epoch => theirs = ours,
                Some(ours) if ours.epoch == theirs.epoch => {
                    let both = theirs.recent.iter().chain(&ours.recent);
                    let both = BTreeMap::from_iter(both.map(|&sent| (sent.stored.base, sent)));
                    let older = both.len().saturating_sub(BATCHES_KEPT);
                    theirs.recent = both.into_values().skip(older).collect();
                    theirs.last_seen_ms = theirs.last_seen_ms.max(ours.last_seen_ms);
                }
                _ => {}
            }
            self.known.insert(id, theirs);
        }
    }

    pub(crate) fn knows(&self, id: ProducerId) -> bool {
        self.known.contains_key(&id)
    }

    pub(crate) fn expire(&mut self, now_ms: i64) {
        self.known.retain(|_, producer| now_ms.saturating_sub(producer.last_seen_ms) < EXPIRY_MS);
    }

    /// Whether any remembered batch reaches past `offset`.
    pub(crate) fn any_past(&self, offset: Offset) -> bool {
        self.known.values().any(|producer| producer.end() > offset)
    }

    /// The first offsets of the batches that it remembers, up to `end`.
    pub(crate) fn batches_before(&self, end: Offset) -> impl Iterator<Item = Offset> {
        let all = self.known.values().flat_map(|producer| &producer.recent);
        all.map(|sent| sent.stored.base).filter(move |&base| base < end)
    }

    /// Forgets the batches past `end`, and the producers that then have none. A batch that its
    /// client could still send again is among the last five, so no retry is stored twice.
    pub(crate) fn undo_past(&mut self, end: Offset) {
        self.known.retain(|_, producer| {
            producer.recent.retain(|sent| sent.stored.end <= end);
            !producer.recent.is_empty()
        });
    }

    fn forget_the_idlest(&mut self) {
        let mut ends: Vec<_> = self.known.values().map(Producer::end).collect();
        let (_, &mut cutoff, _) = ends.select_nth_unstable(PRODUCERS_MAX / 10);
        self.known.retain(|_, producer| producer.end() > cutoff);
    }
}

impl Producer {
    fn end(&self) -> Offset {
        self.recent.back().map_or(Offset(0), |last| last.stored.end)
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

    #[test]
    fn the_last_five_batches_are_known_as_retries_and_the_sixth_is_out_of_order() {
        let mut producers = Producers::default();
        (0..6).for_each(|n| producers.record(&batch(1, 0, 2 * n, 100 + 2 * n as u64), 0));
        assert_eq!(producers.check(&batch(1, 0, 2, 0)).unwrap().unwrap().base, Offset(102));
        let refused = SequenceError::OutOfOrder { id: ProducerId(1), sent: 0, expected: 12 };
        assert_eq!(producers.check(&batch(1, 0, 0, 0)), Err(refused));
    }

    #[test]
    fn undoing_a_tail_keeps_the_retries_before_it_and_takes_the_rest_again() {
        let mut producers = Producers::default();
        (0..4).for_each(|n| producers.record(&batch(1, 0, 2 * n, 2 * n as u64), 0));
        producers.record(&batch(2, 0, 0, 8), 0);
        producers.undo_past(Offset(4));
        assert_eq!(producers.check(&batch(1, 0, 2, 0)).unwrap().unwrap().base, Offset(2));
        assert_eq!(producers.check(&batch(1, 0, 4, 0)), Ok(None));
        assert!(producers.check(&batch(1, 0, 6, 0)).is_err());
        assert!(!producers.knows(ProducerId(2)));
    }

    #[test]
    fn sequence_numbers_wrap_and_a_new_epoch_starts_at_zero() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 3, i32::MAX, 0), 0);
        assert_eq!(producers.check(&batch(1, 3, 1, 0)), Ok(None));
        assert_eq!(producers.check(&batch(1, 4, 0, 0)), Ok(None));
        assert!(matches!(
            producers.check(&batch(1, 4, 1, 0)),
            Err(SequenceError::OutOfOrder { .. })
        ));
        assert!(matches!(
            producers.check(&batch(1, 2, 1, 0)),
            Err(SequenceError::StaleEpoch { .. })
        ));
    }

    #[test]
    fn producers_are_bounded_by_age_and_by_count() {
        let mut producers = Producers::default();
        (0..=PRODUCERS_MAX as u64).for_each(|id| producers.record(&batch(id, 0, 0, 2 * id), 5));
        assert!(producers.known.len() < PRODUCERS_MAX);
        assert!(producers.known.contains_key(&ProducerId(PRODUCERS_MAX as u64)));
        producers.expire(5 + EXPIRY_MS);
        assert!(producers.known.is_empty());
    }
}
