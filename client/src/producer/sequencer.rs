//! One partition's batches on their way: what may be sent next, and what a reply means. No I/O.
//!
//! Invariant: a batch that may be in the log is only ever sent again under the same stamp, so the
//! broker can tell the repeat. A batch takes a new stamp only when it, and every batch after it,
//! is known not to be stored. Brokers keep a producer's epoch per partition, so each partition
//! raises its own (KIP-360). In a transaction only the coordinator may, so there a gap is final.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use larch_protocol::batch::ProducerStamp;
use larch_protocol::{ErrorCode, Offset, ProducerEpoch, ProducerId};

use super::batch::Batch;
use super::delivery::Outcome;
use crate::retry::backoff;
use crate::{Codec, Error};

/// Brokers remember this many batches of a producer, so no more may be undecided at once.
const WINDOW: u64 = 5;
const EPOCH_MAX: ProducerEpoch = ProducerEpoch(i16::MAX as u16 - 1);

/// What InitProducerId gives.
pub(super) type Identity = (ProducerId, ProducerEpoch);

#[derive(Debug)]
struct Slot {
    batch: Batch,
    /// Counts the batches sealed in this partition. Replies find their batch by it.
    ticket: Option<u64>,
    in_flight: bool,
}

#[derive(Debug, Default)]
pub(super) struct Sequencer {
    queue: VecDeque<Slot>,
    /// The next batch's stamp, if the producer is idempotent.
    stamp: Option<ProducerStamp>,
    transactional: bool,
    /// Where a transaction's sequences go on after a split. Each record keeps its number.
    resume: Option<ProducerStamp>,
    next_ticket: u64,
    /// Requests without a reply, even those whose batch has expired.
    in_flight: usize,
    /// Whether the last reply was good. Until then one batch travels at a time: a broker takes
    /// any sequence from a producer that it does not know, so the second could pass the first.
    flowing: bool,
    /// Whether a sequence number was spent on a batch that will never be sent again.
    gap: bool,
    /// The least that the topic has refused as too large.
    refused_bytes: Option<usize>,
    failures: u32,
    pause_until: Option<Instant>,
    /// Why the oldest batch is still here.
    pub trouble: Option<Error>,
    /// The cause of the first loss of a batch.
    pub lost: Option<Error>,
}

impl Sequencer {
    pub fn new(identity: Option<Identity>, transactional: bool) -> Sequencer {
        Sequencer { stamp: identity.map(first_stamp), transactional, ..Sequencer::default() }
    }

    pub fn push(&mut self, batch: Batch) {
        self.queue.push_back(Slot::new(batch));
    }

    pub fn oldest(&self) -> Option<&Batch> {
        self.queue.front().map(|slot| &slot.batch)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether a batch pushed now could leave at once.
    pub fn has_room(&self) -> bool {
        self.queue.len() < if self.flowing { WINDOW as usize } else { 1 }
    }

    /// Whether the epochs of this producer id are used up.
    pub fn needs_identity(&self) -> bool {
        let used_up = self.stamp.is_some_and(|stamp| stamp.epoch >= EPOCH_MAX);
        self.gap && used_up && !self.transactional && self.is_clear()
    }

    pub fn adopt(&mut self, identity: Identity) {
        if self.needs_identity() {
            self.restart(first_stamp(identity));
        }
    }

    /// The next batch to send, with the ticket that its reply must bring back.
    pub fn next(&mut self, now: Instant, codec: Codec) -> Option<(u64, Bytes)> {
        if self.pause_until.is_some_and(|until| now < until)
            || (!self.flowing && self.in_flight > 0)
        {
            return None;
        }
        if let Some(stamp) = self.stamp.filter(|_| self.gap && self.is_clear()) {
            let next = match self.transactional {
                true => self.resume.take()?,
                false if stamp.epoch >= EPOCH_MAX => return None,
                false => first_stamp((stamp.id, ProducerEpoch(stamp.epoch.0 + 1))),
            };
            self.restart(next);
        }
        let at = self.queue.iter().position(|slot| !slot.in_flight)?;
        if self.queue[at].ticket.is_none() {
            let oldest = self.queue[0].ticket.unwrap_or(self.next_ticket);
            if self.next_ticket - oldest >= WINDOW || self.in_flight >= WINDOW as usize {
                return None;
            }
            while self.would_be_refused(&self.queue[at].batch) {
                self.split(at);
            }
            self.queue[at].ticket = Some(self.next_ticket);
            self.next_ticket += 1;
        }
        let slot = &mut self.queue[at];
        let bytes = slot.batch.seal(codec, self.transactional, |records| {
            let stamp = self.stamp.as_mut()?;
            let taken = *stamp;
            stamp.base_sequence = ProducerStamp::sequence_after(taken.base_sequence, records);
            Some(taken)
        });
        slot.in_flight = true;
        self.in_flight += 1;
        Some((slot.ticket?, bytes))
    }

    /// Takes the reply to a ticket: the base offset, or the error.
    pub fn on_reply(&mut self, now: Instant, ticket: u64, reply: Result<Option<Offset>, Error>) {
        self.in_flight -= 1;
        let Some(at) = self.queue.iter().position(|slot| slot.ticket == Some(ticket)) else {
            return;
        };
        self.queue[at].in_flight = false;
        let error = match reply {
            Err(error) if error.code() != Some(ErrorCode::DUPLICATE_SEQUENCE_NUMBER) => error,
            stored => {
                self.remove(at).finish(Outcome::Stored(stored.ok().flatten()));
                if at == 0 {
                    self.flowing = self.stamp.is_some() && !self.gap;
                    (self.failures, self.trouble) = (0, None);
                }
                return;
            }
        };
        self.flowing = false;
        self.queue[at].batch.maybe_stored |= may_have_stored(&error);
        // A later batch fails because of the one before it. It is judged once it is the oldest.
        if at == 0 {
            self.on_oldest_failed(now, error);
        }
    }

    /// Gives up on the batches that have waited for `limit`. Without other trouble, the cause
    /// is `silence`.
    pub fn expire(&mut self, now: Instant, limit: Duration, silence: impl Fn() -> Error) {
        while self.oldest().is_some_and(|batch| now.duration_since(batch.opened) >= limit) {
            self.abandon_oldest(self.trouble.clone().unwrap_or_else(&silence).timed_out(limit));
        }
    }

    /// Ends the pause that the old leader's failures have earned.
    pub fn on_new_leader(&mut self) {
        (self.failures, self.pause_until) = (0, None);
    }

    /// Hears of an error that came before any send. One that no retry cures ends every batch.
    pub fn on_blocked(&mut self, error: &Error) {
        self.trouble = self.oldest().map(|_| error.clone());
        if !error.is_retriable() {
            self.abandon_all(error);
        }
    }

    pub fn abandon_all(&mut self, cause: &Error) {
        while !self.queue.is_empty() {
            self.abandon_oldest(cause.clone());
        }
    }

    fn on_oldest_failed(&mut self, now: Instant, error: Error) {
        let oldest = &self.queue[0].batch;
        let unsure = oldest.maybe_stored;
        let owns_epoch = self.stamp.is_some() && !self.transactional;
        match error.code() {
            // The broker would have recognised a repeat, so neither this nor a later batch is there.
            Some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER) if owns_epoch => {
                self.none_is_stored();
            }
            Some(ErrorCode::UNKNOWN_PRODUCER_ID | ErrorCode::INVALID_PRODUCER_EPOCH)
                if owns_epoch && !unsure =>
            {
                self.gap = true;
            }
            Some(ErrorCode::MESSAGE_TOO_LARGE | ErrorCode::RECORD_LIST_TOO_LARGE)
                if oldest.records() > 1 && !unsure =>
            {
                (self.refused_bytes, self.resume) = (Some(oldest.plain_bytes()), oldest.stamp());
                self.none_is_stored();
                return self.split(0);
            }
            _ if error.is_retriable() => {}
            _ => return self.abandon_oldest(error),
        }
        self.pause_until = Some(now + backoff(self.failures));
        self.failures += 1;
        self.trouble = Some(error);
    }

    fn none_is_stored(&mut self) {
        self.gap = self.stamp.is_some();
        self.queue.iter_mut().for_each(|slot| slot.batch.maybe_stored = false);
    }

    fn abandon_oldest(&mut self, cause: Error) {
        let slot = &mut self.queue[0];
        slot.batch.maybe_stored |= slot.in_flight;
        if slot.ticket.is_some() {
            (self.gap, self.flowing) = (self.stamp.is_some(), false);
        }
        self.lost.get_or_insert_with(|| cause.clone());
        self.remove(0).give_up(cause);
    }

    /// Whether the waiting batches may all take new stamps. Those behind an unsent one cannot
    /// have been stored, since the broker takes sequences in order.
    fn is_clear(&self) -> bool {
        let mut sent = self.queue.iter().take_while(|slot| slot.ticket.is_some());
        self.in_flight == 0 && !sent.any(|slot| slot.batch.maybe_stored)
    }

    fn restart(&mut self, stamp: ProducerStamp) {
        (self.stamp, self.gap, self.flowing) = (Some(stamp), false, false);
        for slot in &mut self.queue {
            slot.batch.unseal();
            (slot.ticket, slot.batch.maybe_stored) = (None, false);
        }
    }

    fn would_be_refused(&self, batch: &Batch) -> bool {
        batch.records() > 1 && self.refused_bytes.is_some_and(|bytes| batch.plain_bytes() >= bytes)
    }

    fn split(&mut self, at: usize) {
        for half in self.remove(at).split().into_iter().rev() {
            self.queue.insert(at, Slot::new(half));
        }
    }

    fn remove(&mut self, at: usize) -> Batch {
        self.queue.remove(at).expect("the position was found in this queue").batch
    }
}

impl Slot {
    fn new(batch: Batch) -> Slot {
        Slot { batch, ticket: None, in_flight: false }
    }
}

fn first_stamp((id, epoch): Identity) -> ProducerStamp {
    ProducerStamp { id, epoch, base_sequence: 0 }
}

/// Whether a batch can be in the log despite this error. Even "not the leader" can follow an
/// append, when leadership moves while the leader waits for its followers.
fn may_have_stored(error: &Error) -> bool {
    match error {
        Error::Broker { code, .. } => match *code {
            ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::CORRUPT_MESSAGE => false,
            ErrorCode::UNKNOWN_SERVER_ERROR => true,
            code => code.is_retriable(),
        },
        Error::Invalid(_) | Error::Unsupported { .. } => false,
        _ => true,
    }
}
