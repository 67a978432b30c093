//! The encodings that are our own, held against independent ones and against arbitrary input.

mod admission;
mod any_bytes;
mod batches;
mod entries;
mod fetch_reply;
mod versions;

use bytes::Bytes;
use larch_protocol::batch::STAMP_BYTES;

/// Gives a batch that was edited the length and CRC of its new bytes.
fn reseal(mut batch: Vec<u8>) -> Bytes {
    let length = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    let crc = crc32c::crc32c(&batch[STAMP_BYTES + 5..]);
    batch[STAMP_BYTES + 1..][..4].copy_from_slice(&crc.to_be_bytes());
    batch.into()
}

/// Proptest looks for a crate root beside which to save failures, and a test binary has none.
fn cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config { cases, failure_persistence: None, ..Default::default() }
}
