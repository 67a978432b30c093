//! Records with keys, for compacted topics.

use std::collections::BTreeMap;

use bytes::Bytes;
use larch_protocol::compression::Codec;

use super::{Record, batch_of, records_in};

/// Has a topic compacted within seconds of each write.
pub const COMPACT_SOON: [(&str, &str); 2] =
    [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "200")];

/// A batch of records given as `key=value`, or as `key` alone for a tombstone.
pub fn batch<S: AsRef<str>>(records: impl IntoIterator<Item = S>) -> Bytes {
    let record = |text: S| {
        let text = text.as_ref();
        let (key, value) = text.split_once('=').map_or((text, None), |(k, v)| (k, Some(v.into())));
        Record { key: Some(key.into()), value, ..Record::new("") }
    };
    batch_of(&records.into_iter().map(record).collect::<Vec<_>>(), Codec::None, None)
}

/// The records in `bytes` by their offsets, in the form that [`batch`] takes.
pub fn records(bytes: &[u8]) -> BTreeMap<i64, String> {
    let text = |Record { key, value, .. }| {
        let parts: Vec<_> = key.into_iter().chain(value).collect();
        String::from_utf8(parts.join(&b'=')).unwrap()
    };
    records_in(bytes).into_iter().map(|(offset, record)| (offset, text(record))).collect()
}

/// What [`records`] gives for these.
pub fn at(records: &[(i64, &str)]) -> BTreeMap<i64, String> {
    records.iter().map(|&(offset, text)| (offset, text.to_owned())).collect()
}
