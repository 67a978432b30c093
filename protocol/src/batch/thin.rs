//! Batches as compaction leaves them: with fewer records than offsets, or with none.
//!
//! Invariant: a batch keeps its offsets, its leader epoch and its producer's stamp, and a record
//! keeps its offset and every byte.

use std::ops::Range;

use super::header::{CODEC_MASK, TRANSACTIONAL};
use super::{Batch, BatchError, HEADER_BYTES, Header, NO_TIMESTAMP, Record, builder};
use crate::{LeaderEpoch, Offset};

/// What is left of a batch.
#[derive(Debug, PartialEq, Eq)]
pub enum Thinned {
    /// It has records, and they all stay.
    Whole,
    /// This batch, which has some of them.
    Part(Header, Vec<u8>),
    /// No record.
    Nothing,
}

impl Batch<'_> {
    /// Drops the records that `keep` does not want.
    pub fn thin(
        &self,
        decompressed_bytes_max: usize,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Thinned, BatchError> {
        let (_turn, body) = self.body_in_turn(decompressed_bytes_max)?;
        let (mut records, mut kept) = (self.header.records(&body), Vec::new());
        let mut header = Header { record_count: 0, max_timestamp: NO_TIMESTAMP, ..self.header };
        let mut from = 0;
        while let Some(record) = records.next() {
            let (record, to) = (record?, body.len() - records.unread_bytes());
            if keep(&record) {
                kept.extend_from_slice(&body[from..to]);
                header.record_count += 1;
                header.max_timestamp = header.max_timestamp.max(record.timestamp);
            }
            from = to;
        }
        Ok(match header.record_count {
            0 => Thinned::Nothing,
            count if count == self.header.record_count => Thinned::Whole,
            _ => {
                let mut bytes = builder::pack(&kept, header.codec()?, None);
                header.seal(&mut bytes);
                Thinned::Part(header, bytes)
            }
        })
    }
}

impl Header {
    /// The most offsets that one batch can stand for.
    pub const OFFSETS_MAX: u64 = 1 << 31;

    /// This batch, which is `bytes`, as one that counts without a marker.
    pub fn committed(&self, mut bytes: Vec<u8>) -> (Header, Vec<u8>) {
        let mut header = Header { attributes: self.attributes & !TRANSACTIONAL, ..*self };
        header.seal(&mut bytes);
        (header, bytes)
    }

    /// This batch without its records, and so outside any transaction.
    pub fn emptied(&self) -> (Header, [u8; HEADER_BYTES]) {
        let attributes = self.attributes & !(CODEC_MASK | TRANSACTIONAL);
        let (mut header, mut bytes) =
            (Header { record_count: 0, attributes, ..*self }, [0; HEADER_BYTES]);
        header.seal(&mut bytes);
        (header, bytes)
    }

    /// An empty batch that stands for from 1 to [`Header::OFFSETS_MAX`] offsets.
    pub fn filler(
        offsets: Range<Offset>,
        epoch: Option<LeaderEpoch>,
    ) -> (Header, [u8; HEADER_BYTES]) {
        let count = offsets.end - offsets.start;
        assert!((1..=Self::OFFSETS_MAX).contains(&count), "no batch holds {count} offsets");
        let header = Header {
            base_offset: offsets.start,
            leader_epoch: epoch,
            last_offset_delta: (count - 1) as u32,
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            ..Header::default()
        };
        header.emptied()
    }
}
