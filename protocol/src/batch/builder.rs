//! Writes a batch as a producer does: offsets from zero, and no leader epoch.

use bytes::Bytes;

use super::header::TRANSACTIONAL;
use super::{HEADER_BYTES, Header, ProducerStamp, varint};
use crate::compression::Codec;

/// Collects records, then builds the batch.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    /// Room for the header, then the records.
    bytes: Vec<u8>,
    header: Header,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        BatchBuilder { bytes: vec![0; HEADER_BYTES], header: Header::default() }
    }
}

impl BatchBuilder {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a record.
    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) {
        let header = &mut self.header;
        if header.record_count == 0 {
            (header.base_timestamp, header.max_timestamp) = (timestamp, timestamp);
        }
        header.max_timestamp = header.max_timestamp.max(timestamp);
        header.last_offset_delta = header.record_count;
        header.record_count += 1;

        let time_delta = timestamp.wrapping_sub(header.base_timestamp);
        let offset_delta = i64::from(header.last_offset_delta);
        let header_fields = || headers.iter().flat_map(|&(name, value)| [Some(name), value]);
        let length = 1
            + [time_delta, offset_delta, headers.len() as i64]
                .map(varint::size)
                .iter()
                .sum::<usize>()
            + [key, value].into_iter().chain(header_fields()).map(field_size).sum::<usize>();

        let out = &mut self.bytes;
        out.reserve(length + 5);
        varint::put(out, length as i64);
        out.push(0);
        varint::put(out, time_delta);
        varint::put(out, offset_delta);
        put_field(out, key);
        put_field(out, value);
        varint::put(out, headers.len() as i64);
        header_fields().for_each(|field| put_field(out, field));
    }

    /// How many records have been added.
    pub fn record_count(&self) -> u32 {
        self.header.record_count
    }

    /// The batch's length before compression, header included.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The finished batch. A broker refuses one without records.
    pub fn build(self, codec: Codec, producer: Option<ProducerStamp>) -> Bytes {
        self.seal(0, codec, producer).1
    }

    /// The finished batch, as part of its producer's transaction.
    pub fn build_transactional(self, codec: Codec, producer: ProducerStamp) -> Bytes {
        self.seal(TRANSACTIONAL, codec, Some(producer)).1
    }

    pub(super) fn seal(
        mut self,
        flags: u16,
        codec: Codec,
        producer: Option<ProducerStamp>,
    ) -> (Header, Bytes) {
        self.header.producer = producer;
        self.header.attributes = flags | codec as u16;
        let mut batch = match codec {
            Codec::None => self.bytes,
            _ => pack(&self.bytes[HEADER_BYTES..], codec, None),
        };
        self.header.seal(&mut batch);
        (self.header, batch.into())
    }
}

/// Room for a header, then `body` compressed.
pub(super) fn pack(body: &[u8], codec: Codec, level: Option<i32>) -> Vec<u8> {
    let mut batch = vec![0; HEADER_BYTES];
    codec.compress(body, level, &mut batch);
    batch
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::size(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
