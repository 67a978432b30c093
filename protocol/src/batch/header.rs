//! The 61 fixed bytes at the start of a batch.

use bytes::{Buf, BufMut};

use super::{BatchError, Records};
use crate::compression::Codec;
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};

/// The length of a batch's header.
pub const HEADER_BYTES: usize = 61;
/// The leading bytes that the CRC leaves out: base offset, length and leader epoch.
pub const STAMP_BYTES: usize = 16;

/// The length field counts the bytes after itself.
const UNCOUNTED_BYTES: usize = 12;
const MAGIC: i8 = 2;
const CRC_AT: usize = STAMP_BYTES + 1;
/// Where the bytes that the CRC covers begin.
pub const CHECKED_FROM: usize = CRC_AT + 4;

pub(super) const CODEC_MASK: u16 = 0b111;
pub(super) const LOG_APPEND_TIME: u16 = 1 << 3;
pub(super) const TRANSACTIONAL: u16 = 1 << 4;
pub(super) const CONTROL: u16 = 1 << 5;

/// What an idempotent producer writes on a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    /// The producer.
    pub id: ProducerId,
    /// Its epoch.
    pub epoch: ProducerEpoch,
    /// The first record's sequence number; `-1` on a control batch.
    pub base_sequence: i32,
}

impl ProducerStamp {
    /// The sequence number `count` records after `sequence`. Numbers wrap to 0 after `i32::MAX`.
    pub fn sequence_after(sequence: i32, count: u32) -> i32 {
        sequence.wrapping_add(count as i32) & i32::MAX
    }
}

/// A batch's fixed fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The first record's offset.
    pub base_offset: Offset,
    /// The whole batch's length, header included.
    pub batch_bytes: usize,
    /// The epoch of the leader that stored it.
    pub leader_epoch: Option<LeaderEpoch>,
    /// CRC-32C of everything from the attributes on.
    pub crc: u32,
    /// The codec and the flags.
    pub attributes: u16,
    /// The last offset, less the base offset.
    pub last_offset_delta: u32,
    /// What the records' timestamps are relative to.
    pub base_timestamp: i64,
    /// The largest timestamp in the batch.
    pub max_timestamp: i64,
    /// Present if the producer is idempotent.
    pub producer: Option<ProducerStamp>,
    /// How many records follow.
    pub record_count: u32,
}

impl Header {
    /// Reads a header from the start of `bytes`. The records need not follow.
    pub fn parse(bytes: &[u8]) -> Result<Header, BatchError> {
        // Older formats keep their magic at the same place, but may be shorter than our header.
        match bytes.get(STAMP_BYTES).map(|&magic| magic as i8) {
            Some(MAGIC) | None => {}
            Some(other) => return Err(BatchError::Magic(other)),
        }
        let mut at = bytes.get(..HEADER_BYTES).ok_or(BatchError::Truncated)?;
        let invalid = BatchError::Invalid;
        let base_offset = Offset::from_wire(at.get_i64()).ok_or(invalid("negative base offset"))?;
        let length = at.get_i32();
        if length < (HEADER_BYTES - UNCOUNTED_BYTES) as i32 {
            return Err(BatchError::Length(length));
        }
        let leader_epoch = LeaderEpoch::from_wire(at.get_i32());
        at.advance(1);
        let (crc, attributes, last_offset_delta) = (at.get_u32(), at.get_u16(), at.get_i32());
        let (base_timestamp, max_timestamp) = (at.get_i64(), at.get_i64());
        let (id, epoch, base_sequence) = (at.get_i64(), at.get_i16(), at.get_i32());
        let producer = match (ProducerId::from_wire(id), ProducerEpoch::from_wire(epoch)) {
            (Some(id), Some(epoch)) => Some(ProducerStamp { id, epoch, base_sequence }),
            (Some(_), None) => return Err(invalid("a producer id without an epoch")),
            (None, _) => None,
        };
        Ok(Header {
            base_offset,
            batch_bytes: length as usize + UNCOUNTED_BYTES,
            leader_epoch,
            crc,
            attributes,
            last_offset_delta: u32::try_from(last_offset_delta)
                .map_err(|_| invalid("negative last offset delta"))?,
            base_timestamp,
            max_timestamp,
            producer,
            record_count: u32::try_from(at.get_i32())
                .map_err(|_| invalid("negative record count"))?,
        })
    }

    /// The offset after the batch's last.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + (u64::from(self.last_offset_delta) + 1)
    }

    /// How the records are compressed.
    pub fn codec(&self) -> Result<Codec, BatchError> {
        let id = (self.attributes & CODEC_MASK) as u8;
        Codec::from_id(id).ok_or(BatchError::UnknownCodec(id))
    }

    /// Whether every record's time is the broker's, kept in `max_timestamp`.
    pub fn is_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    /// Whether the batch is part of a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// Whether the batch holds a transaction marker in place of records.
    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// Its producer, if it holds records of a transaction.
    pub fn transaction(&self) -> Option<ProducerStamp> {
        self.producer.filter(|_| self.is_transactional() && !self.is_control())
    }

    /// The records in `body`, which comes from [`Batch::body`](super::Batch::body).
    pub fn records<'a>(&self, body: &'a [u8]) -> Records<'a> {
        Records::new(self, body)
    }

    /// The first [`STAMP_BYTES`] of the batch, from this header's fields.
    pub fn stamp(&self) -> [u8; STAMP_BYTES] {
        let mut stamp = [0; STAMP_BYTES];
        let mut at = &mut stamp[..];
        at.put_i64(self.base_offset.to_wire());
        at.put_u32((self.batch_bytes - UNCOUNTED_BYTES) as u32);
        at.put_i32(LeaderEpoch::option_to_wire(self.leader_epoch));
        stamp
    }

    /// Takes length and CRC from `batch`, and writes this header over its first bytes.
    pub(super) fn seal(&mut self, batch: &mut [u8]) {
        self.batch_bytes = batch.len();
        let mut at = &mut batch[..HEADER_BYTES];
        at.put_slice(&self.stamp());
        at.put_i8(MAGIC);
        at.put_u32(0);
        at.put_u16(self.attributes);
        at.put_u32(self.last_offset_delta);
        at.put_i64(self.base_timestamp);
        at.put_i64(self.max_timestamp);
        at.put_i64(ProducerId::option_to_wire(self.producer.map(|p| p.id)));
        at.put_i16(ProducerEpoch::option_to_wire(self.producer.map(|p| p.epoch)));
        at.put_i32(self.producer.map_or(-1, |p| p.base_sequence));
        at.put_u32(self.record_count);
        self.crc = crc_of(batch);
        batch[CRC_AT..CHECKED_FROM].copy_from_slice(&self.crc.to_be_bytes());
    }
}

pub(super) fn crc_of(batch: &[u8]) -> u32 {
    crc32c::crc32c(&batch[CHECKED_FROM..])
}
