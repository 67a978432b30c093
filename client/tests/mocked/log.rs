//! A partition in memory, which judges sequences as a broker does.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use larch_protocol::batch::{Batch, ProducerStamp, batches};
use larch_protocol::{ErrorCode, Offset, ProducerId};

#[derive(Default)]
pub struct Log {
    pub bytes: Vec<u8>,
    pub end: u64,
    /// The leader's epoch, which it writes into each batch.
    pub epoch: i32,
    /// Each producer's last five batches: stamp, record count and base offset.
    producers: HashMap<ProducerId, VecDeque<(ProducerStamp, u32, u64)>>,
}

impl Log {
    /// Returns the base offset.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64, ErrorCode> {
        let header = Batch::parse(bytes).unwrap().header;
        if let Some(stamp) = header.producer {
            let recent = self.producers.entry(stamp.id).or_default();
            if let Some(&(.., base)) = recent.iter().find(|(seen, ..)| *seen == stamp) {
                return Ok(base);
            }
            let expected = match recent.back() {
                None => stamp.base_sequence,
                Some((last, ..)) if last.epoch > stamp.epoch => {
                    return Err(ErrorCode::INVALID_PRODUCER_EPOCH);
                }
                Some((last, ..)) if last.epoch < stamp.epoch => 0,
                Some((last, count, _)) => last.base_sequence + *count as i32,
            };
            if stamp.base_sequence != expected {
                return Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
            }
            recent.push_back((stamp, header.record_count, self.end));
            recent.drain(..recent.len().saturating_sub(5));
        }
        Ok(self.push(bytes))
    }

    /// Appends without judging.
    pub fn push(&mut self, bytes: &[u8]) -> u64 {
        let base = self.end;
        let parts = [&base.to_be_bytes(), &bytes[8..12], &self.epoch.to_be_bytes(), &bytes[16..]];
        self.bytes.extend(parts.concat());
        self.end += u64::from(Batch::parse(bytes).unwrap().header.record_count);
        base
    }

    /// Drops the batches from `end` on.
    pub fn truncate(&mut self, end: u64) {
        let dropped = self.read(end, usize::MAX).len();
        self.bytes.truncate(self.bytes.len() - dropped);
        self.end = end;
    }

    /// The last epoch up to `asked` that has batches, and the offset after them.
    pub fn end_of(&self, asked: i32) -> (i32, u64) {
        let headers = self.batches().map(|batch| batch.header);
        let ends = headers.map(|it| (it.leader_epoch.unwrap().to_wire(), it.end_offset().0));
        ends.take_while(|&(epoch, _)| epoch <= asked).last().unwrap_or((asked, 0))
    }

    /// From the batch that holds `offset`. As Apache Kafka does, this cuts at the limit, but
    /// never inside the first batch.
    pub fn read(&self, offset: u64, limit_bytes: usize) -> Bytes {
        let before = self.batches().take_while(|batch| batch.header.end_offset() <= Offset(offset));
        let rest = &self.bytes[before.map(|batch| batch.bytes().len()).sum()..];
        let first = Batch::parse(rest).map_or(0, |batch| batch.bytes().len());
        Bytes::copy_from_slice(&rest[..limit_bytes.max(first).min(rest.len())])
    }

    pub fn batches(&self) -> impl Iterator<Item = Batch<'_>> {
        batches(&self.bytes).map(Result::unwrap)
    }

    pub fn values(&self) -> Vec<String> {
        let mut values = Vec::new();
        for batch in self.batches() {
            let body = batch.body(usize::MAX >> 1).unwrap();
            let records = batch.header.records(&body).map(|record| record.unwrap().value.unwrap());
            values.extend(records.map(|value| String::from_utf8(value.to_vec()).unwrap()));
        }
        values
    }
}
