//! A record on its way to a producer, and the partition that its key stands for.

use std::num::NonZeroU32;

use crate::PartitionIndex;

/// The most that a record's lengths and deltas take in a batch, and likewise a header's.
const RECORD_OVERHEAD_BYTES: usize = 36;
const HEADER_OVERHEAD_BYTES: usize = 10;

/// A record to send. It borrows its bytes, which `send` copies once, into a batch. A key or a
/// value that is never set is null, which differs from empty.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Record<'a> {
    pub(super) topic: &'a str,
    pub(super) partition: Option<PartitionIndex>,
    pub(super) timestamp: Option<i64>,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: &'a [(&'a [u8], Option<&'a [u8]>)],
}

impl<'a> Record<'a> {
    /// A record for `topic`, with a null key and a null value.
    pub fn to(topic: &'a str) -> Self {
        Record { topic, partition: None, timestamp: None, key: None, value: None, headers: &[] }
    }

    /// Sets the key, which chooses the partition unless one is named.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sets the value.
    pub fn value(self, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { value: Some(value.as_ref()), ..self }
    }

    /// Sets the headers. Names may repeat, and their order is kept.
    pub fn headers(self, headers: &'a [(&'a [u8], Option<&'a [u8]>)]) -> Self {
        Self { headers, ..self }
    }

    /// Names the partition.
    pub fn partition(self, partition: PartitionIndex) -> Self {
        Self { partition: Some(partition), ..self }
    }

    /// Sets the time, in milliseconds since 1970. Default: the time of `send`.
    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// No less than the record takes in a batch.
    pub(super) fn size_bytes(&self) -> usize {
        let length = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        let headers = self.headers.iter();
        let headers =
            headers.map(|&(name, value)| HEADER_OVERHEAD_BYTES + name.len() + length(value));
        RECORD_OVERHEAD_BYTES + length(self.key) + length(self.value) + headers.sum::<usize>()
    }
}

/// The partition in which this producer, like Java's, places a key.
pub fn partition_for_key(key: &[u8], partitions: NonZeroU32) -> PartitionIndex {
    PartitionIndex((murmur2(key) & 0x7fff_ffff) % partitions)
}

/// MurmurHash2 with the seed that Kafka's clients agree on.
fn murmur2(key: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    let mix = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, &word| {
        let word = mix(u32::from_le_bytes(word));
        mix(hash) ^ mix(word ^ (word >> 24))
    });
    if !tail.is_empty() {
        hash = mix(hash ^ tail.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)));
    }
    hash = mix(hash ^ (hash >> 13));
    hash ^ (hash >> 15)
}
