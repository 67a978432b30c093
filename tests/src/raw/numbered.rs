//! Records whose values name their offsets, so that any reader can check what it gets.

use std::ops::Range;

use bytes::Bytes;
use larch_protocol::batch::ProducerStamp;
use larch_protocol::compression::Codec;
use larch_protocol::{ProducerEpoch, ProducerId};

use super::{Record, batch_of};

/// A batch of so many has an index entry to itself, so that finding it reads nothing.
pub const BATCH: i64 = 200;

/// The 512 bytes that belong at `offset`.
pub fn value(offset: i64) -> String {
    format!("{offset:15} ").repeat(32)
}

/// Cuts `offsets` into runs of at most [`BATCH`].
pub fn batches(offsets: Range<i64>) -> impl Iterator<Item = Range<i64>> {
    offsets.clone().step_by(BATCH as usize).map(move |at| at..offsets.end.min(at + BATCH))
}

/// A batch from one idempotent producer whose sequence numbers are the offsets, so it can be sent
/// again. No test's cluster lives long enough to give out that producer's id.
pub fn batch(offsets: Range<i64>) -> Bytes {
    let (id, base_sequence) = (ProducerId(1 << 60), offsets.start as i32);
    let records = Vec::from_iter(offsets.map(value).map(Record::new));
    let stamp = ProducerStamp { id, epoch: ProducerEpoch(0), base_sequence };
    batch_of(&records, Codec::None, Some(stamp))
}
