//! Records as owned values, into batches and out of them.

use bytes::Bytes;
use larch_protocol::batch::{BatchBuilder, Header, ProducerStamp, STAMP_BYTES, batches};
use larch_protocol::compression::Codec;
use larch_protocol::now_ms;

/// Everything in a record that its producer chooses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Record {
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Record {
    /// A record with this value and the present time.
    pub fn new(value: impl AsRef<[u8]>) -> Record {
        Record::at(now_ms(), value)
    }

    /// A record with this timestamp and value.
    pub fn at(timestamp: i64, value: impl AsRef<[u8]>) -> Record {
        Record { timestamp, value: Some(value.as_ref().into()), ..Record::default() }
    }
}

/// An uncompressed batch with a record for each value.
pub fn batch(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Bytes {
    batch_of(&values.into_iter().map(Record::new).collect::<Vec<_>>(), Codec::None, None)
}

/// A batch of these records.
pub fn batch_of(records: &[Record], codec: Codec, producer: Option<ProducerStamp>) -> Bytes {
    let mut builder = BatchBuilder::new();
    for Record { timestamp, key, value, headers } in records {
        let headers: Vec<_> = headers.iter().map(|(n, v)| (n.as_bytes(), v.as_deref())).collect();
        builder.push(*timestamp, key.as_deref(), value.as_deref(), &headers);
    }
    builder.build(codec, producer)
}

/// Gives a batch that was edited the CRC of its new bytes.
pub fn reseal(mut batch: Vec<u8>) -> Bytes {
    let (crc, checked) = batch[STAMP_BYTES + 1..].split_at_mut(4);
    crc.copy_from_slice(&crc32c::crc32c(checked).to_be_bytes());
    batch.into()
}

/// The headers of the whole batches in `bytes`.
pub fn headers_in(bytes: &[u8]) -> Vec<Header> {
    batches(bytes).map_while(Result::ok).map(|batch| batch.header).collect()
}

/// The records of the whole batches in `bytes`, with their offsets. Every CRC is checked.
pub fn records_in(bytes: &[u8]) -> Vec<(i64, Record)> {
    let mut all = Vec::new();
    for batch in batches(bytes).map_while(Result::ok) {
        batch.verify_crc().unwrap();
        let body = batch.body(usize::MAX).unwrap();
        for record in batch.header.records(&body).map(Result::unwrap) {
            let header = |(name, value): (&[u8], Option<&[u8]>)| {
                (String::from_utf8(name.into()).unwrap(), value.map(Vec::from))
            };
            let owned = Record {
                timestamp: record.timestamp,
                key: record.key.map(Vec::from),
                value: record.value.map(Vec::from),
                headers: record.headers.map(header).collect(),
            };
            all.push((record.offset.to_wire(), owned));
        }
    }
    all
}
