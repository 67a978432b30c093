//! A batch between its first record and its result.
//!
//! Invariant: a batch holds its share of the producer's memory until it is dropped, and keeps its
//! records once, either open or as the bytes that were sent.

use std::mem;
use std::time::Instant;

use bytes::Bytes;
use larch_protocol::batch::{self, BatchBuilder, ProducerStamp};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::delivery::{Outcome, promise};
use crate::{Codec, DeliveryError, Error};

#[derive(Debug)]
pub(super) struct Batch {
    /// Rises with each batch that a producer opens. The halves of a split keep it.
    pub serial: u64,
    pub opened: Instant,
    pub memory: OwnedSemaphorePermit,
    /// Whether an earlier attempt may have reached the log.
    pub maybe_stored: bool,
    /// The records, while there is no `sealed`.
    pub builder: BatchBuilder,
    sealed: Option<Sealed>,
    result: oneshot::Sender<Outcome>,
}

#[derive(Debug)]
struct Sealed {
    bytes: Bytes,
    stamp: Option<ProducerStamp>,
    records: u32,
    plain_bytes: usize,
}

impl Batch {
    pub fn new(
        serial: u64,
        opened: Instant,
        memory: OwnedSemaphorePermit,
        result: oneshot::Sender<Outcome>,
    ) -> Batch {
        let builder = BatchBuilder::new();
        Batch { serial, opened, memory, maybe_stored: false, builder, sealed: None, result }
    }

    pub fn records(&self) -> u32 {
        self.sealed.as_ref().map_or(self.builder.record_count(), |sealed| sealed.records)
    }

    /// The size before compression.
    pub fn plain_bytes(&self) -> usize {
        self.sealed.as_ref().map_or(self.builder.size_bytes(), |sealed| sealed.plain_bytes)
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed.is_some()
    }

    pub fn stamp(&self) -> Option<ProducerStamp> {
        self.sealed.as_ref()?.stamp
    }

    /// The bytes to send. Only the first call asks for a stamp: a retry must repeat them exactly.
    pub fn seal(
        &mut self,
        codec: Codec,
        transactional: bool,
        stamp: impl FnOnce(u32) -> Option<ProducerStamp>,
    ) -> Bytes {
        let sealed = self.sealed.get_or_insert_with(|| {
            let builder = mem::take(&mut self.builder);
            let (records, plain_bytes) = (builder.record_count(), builder.size_bytes());
            let stamp = stamp(records);
            let bytes = match stamp {
                Some(stamp) if transactional => builder.build_transactional(codec, stamp),
                _ => builder.build(codec, stamp),
            };
            Sealed { bytes, stamp, records, plain_bytes }
        });
        sealed.bytes.clone()
    }

    /// Frees the batch to take another stamp.
    pub fn unseal(&mut self) {
        if self.is_sealed() {
            [self.builder, _] = self.take_records(u32::MAX);
        }
    }

    /// Divides a batch of two or more records. Their deliveries follow them.
    pub fn split(mut self) -> [Batch; 2] {
        let at = self.records() / 2;
        let [first, second] = self.take_records(at);
        let share = self.memory.split(self.memory.num_permits() / 2).expect("half is there");
        let half = |builder, memory| {
            let (result, promise) = promise();
            (Batch { builder, ..Batch::new(self.serial, self.opened, memory, result) }, promise)
        };
        let (first, second) = (half(first, share), half(second, self.memory));
        let _ = self.result.send(Outcome::Split { at, halves: [first.1, second.1] });
        [first.0, second.0]
    }

    pub fn finish(self, outcome: Outcome) {
        // Nobody need be listening.
        let _ = self.result.send(outcome);
    }

    pub fn give_up(self, cause: Error) {
        let kind = if self.maybe_stored { DeliveryError::Unknown } else { DeliveryError::Failed };
        self.finish(Outcome::Lost(kind(cause)));
    }

    /// The records before `at`, and the rest. Reading them back is slow but rare, and spares
    /// every other batch a second copy.
    fn take_records(&mut self, at: u32) -> [BatchBuilder; 2] {
        const OURS: &str = "a batch that this producer built is valid";
        let bytes = self.seal(Codec::None, false, |_| None);
        self.sealed = None;
        let built = batch::Batch::parse(&bytes).expect(OURS);
        let body = built.body(i32::MAX as usize).expect(OURS);
        let mut halves = [BatchBuilder::new(), BatchBuilder::new()];
        for (index, record) in (0..).zip(built.header.records(&body)) {
            let record = record.expect(OURS);
            let headers: Vec<_> = record.headers.collect();
            halves[usize::from(index >= at)].push(
                record.timestamp,
                record.key,
                record.value,
                &headers,
            );
        }
        halves
    }
}
